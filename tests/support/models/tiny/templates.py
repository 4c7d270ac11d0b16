"""Short chat templates that give the same output as the published ones."""

_PARTS = """
{%- macro written(content) %}
    {%- if content is string %}{{ content }}
    {%- else %}
        {%- for part in content %}
            {%- if part.type == 'image' %}{{ 'IMAGE' }}
            {%- elif part.type == 'video' %}{{ 'VIDEO' }}
            {%- elif part.type == 'text' %}{{ part.text }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}"""

_DEFAULT_SYSTEM = """
{%- if messages[0].role != 'system' %}
    {{- '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}
{%- endif %}"""

_CHATML = """
{%- for turn in messages %}
    {{- '<|im_start|>' + turn.role + '\\n' + written(turn.content) + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# Only the last turn keeps its thinking markers, so a follow-up does not start with the last prompt.
_CHATML_WITH_SWITCH = """
{%- for turn in messages %}
    {{- '<|im_start|>' + turn.role + '\\n' }}
    {{- written(turn.content).split('</think>')[-1] | trim + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n<think>\\n' }}
    {{- '' if enable_thinking is defined and enable_thinking else '\\n</think>\\n\\n' }}
{%- endif %}"""

_GLM = """
{{- '[gMASK]<sop>' }}
{%- for turn in messages %}{{ '<|' + turn.role + '|>\\n' + written(turn.content) }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"""

_GLM_WITH_SWITCH = """
{%- set at_once = enable_thinking is defined and not enable_thinking %}
{{- '[gMASK]<sop>' }}
{%- for turn in messages %}
    {{- '<|' + turn.role + '|>\\n' }}
    {%- if turn.role == 'assistant' %}
        {{- '<think></think>\\n' + written(turn.content).split('</think>')[-1].strip() }}
    {%- else %}
        {{- written(turn.content) + ('/nothink' if at_once and turn.role == 'user' else '') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|assistant|>\\n' + ('<think></think>\\n' if at_once else '') }}
{%- endif %}"""


def _parts(image, video):
    return _PARTS.replace("VIDEO", video).replace("IMAGE", image)


_QWEN_PARTS = _parts(
    "<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>"
)
_GLM_PARTS = _parts(
    "<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>"
)
QWEN2 = _QWEN_PARTS + _DEFAULT_SYSTEM + _CHATML
QWEN3 = _QWEN_PARTS + _CHATML
QWEN3_5 = _QWEN_PARTS + _CHATML_WITH_SWITCH
GLM_4_1 = _GLM_PARTS + _GLM
GLM_4_5 = _GLM_PARTS + _GLM_WITH_SWITCH
INTERNVL_HF = _parts("<IMG_CONTEXT>\\n", "<video>\\n") + _CHATML
# Original InternVL checkpoints inherit this from their language model. It has no media syntax.
TEXT_ONLY = "{%- macro written(content) %}{{ '' + content }}{% endmacro %}" + _CHATML
