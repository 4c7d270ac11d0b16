"""transformers' own processor and model, given the same messages as a server."""

import base64
import io

import av
import torch
from PIL import Image
from transformers import AutoTokenizer, SmolVLMForConditionalGeneration, SmolVLMProcessor
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.video_utils import VideoMetadata


class _Processor(SmolVLMProcessor):
    """Without its video processor, which needs torchvision.

    That resizes a frame as the image processor does an image that it does not split.
    """

    def check_argument_for_proper_class(self, *_):
        pass


class Reference:
    def __init__(self, model, dtype=torch.float32):
        self.model = SmolVLMForConditionalGeneration.from_pretrained(model, dtype=dtype).eval()
        settings, _ = SmolVLMProcessor.get_processor_dict(model)
        self.processor = _Processor(
            SmolVLMImageProcessorPil.from_pretrained(model),
            AutoTokenizer.from_pretrained(model),
            _NoVideoProcessor(),
            image_seq_len=settings["image_seq_len"],
            chat_template=settings["chat_template"],
        )

    def inputs(self, messages, timestamps_s=()):
        """A video is cut to the frames at `timestamps_s`. Images must all have one detail."""
        conversation, images, videos, splits = [], [], [], True
        for message in messages:
            content = message["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            for part in parts:
                if "image_url" in part:
                    images.append(Image.open(_file_of(part["image_url"])))
                    splits = part["image_url"].get("detail") != "low"
                elif "video_url" in part:
                    videos.append(_frames_at(_file_of(part["video_url"]), timestamps_s))
            bare = [{**part, "type": part["type"].removesuffix("_url")} for part in parts]
            conversation.append({"role": message["role"], "content": bare})
        text = self.processor.apply_chat_template(conversation, add_generation_prompt=True)
        if not videos:
            options = {"images": [images], "do_image_splitting": splits} if images else {}
            return self.processor(text=[text], return_tensors="pt", **options)

        [(frames, metadata)] = videos
        spelled = self.processor.replace_video_token({"video_metadata": [metadata]}, 0)
        pixels = self.processor.image_processor(
            [frames], do_image_splitting=False, return_tensors="pt"
        )
        tokens = self.processor.tokenizer([text.replace("<video>", spelled)], return_tensors="pt")
        return {**tokens, **pixels}

    def generate(self, inputs, count):
        """Greedy tokens past any end of turn, and each step's logits."""
        result = self.model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return result.sequences[0, -count:].tolist(), torch.cat(result.logits)

    @torch.inference_mode()
    def teacher_forced(self, inputs, answer):
        """The likeliest token in each place of `answer`, given the true ones before it."""
        input_ids = torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]])], dim=1)
        pixels = {name: value for name, value in inputs.items() if name.startswith("pixel")}
        logits = self.model(input_ids=input_ids, logits_to_keep=len(answer), **pixels).logits
        return logits[0].argmax(-1).tolist()


class _NoVideoProcessor:
    num_frames = fps = None
    model_input_names = ()


def _file_of(part):
    return io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))


def _frames_at(file, timestamps_s):
    with av.open(file) as container:
        rate = float(container.streams.video[0].average_rate)
        frames = [frame.to_image() for frame in container.decode(video=0)]
    indices = [round(time * rate) for time in timestamps_s]
    metadata = VideoMetadata(len(frames), rate, duration=len(frames) / rate, frames_indices=indices)
    return [frames[index] for index in indices], metadata
