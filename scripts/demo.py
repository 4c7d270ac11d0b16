"""`make demo`: asks about a picture and a clip that it draws, or about DEMO_FILE."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import av
from PIL import Image, ImageDraw

FOLDER = Path("build/demo")
FRAME_RATE = 10


def landscape(size: tuple[int, int]) -> Image.Image:
    picture = Image.new("RGB", size, "skyblue")
    ImageDraw.Draw(picture).rectangle((0, size[1] * 0.75, *size), "forestgreen")
    return picture


def draw_house(path: Path) -> None:
    picture = landscape((512, 384))
    draw = ImageDraw.Draw(picture)
    draw.ellipse((400, 30, 480, 110), "gold")
    draw.rectangle((110, 180, 290, 320), "firebrick")
    draw.polygon([(90, 180), (200, 90), (310, 180)], "saddlebrown")
    draw.rectangle((180, 245, 220, 320), "white")
    for left in (128, 238):
        draw.rectangle((left, 205, left + 34, 239), "lightyellow", "black", 2)
    picture.save(path)


def draw_rolling_ball(path: Path) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", FRAME_RATE, width=384, height=384, bit_rate=10**6)
        for number in range(4 * FRAME_RATE):
            picture = landscape((384, 384))
            ImageDraw.Draw(picture).circle((45 + 7.5 * number, 250), 40, "red")
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())


def ask(prompt: str, file: Path, *flags: str) -> None:
    print(f"\n$ .venv/bin/tandem ask {shlex.join([prompt, str(file), *flags])}", flush=True)
    command = [sys.executable, "-m", "tandem", "ask", *flags, "--", prompt, str(file)]
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def main() -> None:
    prompt = os.environ.get("DEMO_PROMPT")
    if file := os.environ.get("DEMO_FILE"):
        ask(prompt or "Describe what you see.", Path(file).expanduser())
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    draw_house(FOLDER / "house.png")
    draw_rolling_ball(FOLDER / "ball.mp4")
    ask(prompt or "Describe this picture briefly.", FOLDER / "house.png", "--detail=low")
    ask(prompt or "Describe this video briefly.", FOLDER / "ball.mp4", "--num-frames=4")
    print('\nNow one of your own: make demo FILE=photo.jpg PROMPT="What is this?"')


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
