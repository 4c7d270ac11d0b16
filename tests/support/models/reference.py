"""The reference of `tandem verify`, adapted to messages in the HTTP API's format."""

import base64
import io

import torch
from transformers.video_utils import VideoMetadata

from tandem.verify import media, reference
from tandem.verify.processors import Turn
from tandem_core.model.checkpoint import Checkpoint


class Reference(reference.Reference):
    def __init__(self, model, dtype=torch.float32):
        super().__init__(Checkpoint(model), dtype)

    def inputs_for(self, messages, reply=None):
        """`reply` gives each video's timestamps. All images must have the same `detail`."""
        reports = iter(reply["media"] if reply else ())
        options = {}

        def read(part):
            if part["type"] == "text":
                return part["text"]
            item, report = part[part["type"]], next(reports, None)
            label, *encoded = item["url"].split(",")
            files = [io.BytesIO(base64.b64decode(each)) for each in encoded]
            if label.startswith("data:video/jpeg"):
                return _sampled_clip(files, item["fps"])
            if part["type"] == "video_url":
                return media.read_clip(files[0], report["timestamps_s"])
            if item.get("detail") == "low":
                options["do_image_splitting"] = False
            return media.read_image(files[0])

        def parts_of(content):
            return [content] if isinstance(content, str) else list(map(read, content))

        turns = [Turn(message["role"], parts_of(message["content"])) for message in messages]
        return self.inputs(turns, reply["prompt_token_ids"] if reply else (), **options)

    def positions(self, inputs):
        """The (time, height, width) position of each token."""
        if not any(name.endswith("grid_thw") for name in inputs):
            return [(at,) * 3 for at in range(inputs["input_ids"].shape[1])]
        positions, _ = self.model.model.get_rope_index(**inputs)
        return list(map(tuple, positions[:, 0].T.tolist()))

    def generate(self, inputs, count):
        """Returns `count` greedy tokens, ignoring end-of-turn, and each step's logprobs."""
        self.reset()
        result = self.model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return result.sequences[0, -count:].tolist(), torch.cat(result.logits).log_softmax(-1)

    def teacher_forced(self, inputs, answer):
        """The most likely token at each position, given the tokens of `answer` before it."""
        return self.logprobs(inputs, answer).argmax(-1).tolist()


def _sampled_clip(files, fps):
    count = len(files)
    metadata = VideoMetadata(count, fps, duration=count / fps, frames_indices=list(range(count)))
    return media.Clip(list(map(media.read_image, files)), metadata)
