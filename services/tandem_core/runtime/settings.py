"""Settings that several tiers share. Each tier's Settings inherits the groups that it needs.

A field that is declared with `setting()` becomes a flag of the tier's command and of
`tandem serve`, an environment variable, and a keyword of `tandem.launch`. `import tandem` loads all
settings modules, so they must not import torch, FastAPI or PyAV.
"""

from dataclasses import dataclass

from click import Choice, Path

from tandem_core.runtime.flags import COUNT, SECONDS, Devices, setting

POOL_HELP = "HOST:PORT, or several with commas. A DNS name stands for all of its addresses."
_CPU_KERNELS = ("avx512_vnni", "avx512_bf16", "avx512", "avx2", "portable")


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    """With MODEL, these choose the files to serve. All tiers need the same values."""

    revision: str | None = setting(
        str, None, "A branch, tag or commit of MODEL on the Hugging Face hub."
    )
    adapter: str | None = setting(
        str,
        None,
        "A PEFT LoRA adapter to merge: a folder, a hub name, or none to skip MODEL's own.",
    )
    chat_template: str | None = setting(
        str, None, "A Jinja chat template, or its file, to use in place of the model's."
    )


@dataclass(frozen=True, kw_only=True)
class TierSettings(CheckpointSettings):
    model: str  # The command's MODEL argument.
    host: str = setting(str, "127.0.0.1", "The address to listen on.", set_by_launcher=True)
    replica_timeout: float = setting(
        SECONDS, 15, "Seconds without a reply after which a replica counts as dead."
    )
    tier_tls_dir: str | None = setting(
        str,
        None,
        "A folder with ca.crt, tls.crt and tls.key, for mutual TLS between tiers.",
        rejects_empty=True,
    )
    tier_tls_name: str = setting(str, "tandem", "The name that the tiers' certificates must have.")


@dataclass(frozen=True, kw_only=True)
class ComputeSettings:
    device: str = setting(
        Devices(), "auto", "cpu, cuda, or GPUs such as cuda:0,cuda:1. auto prefers a GPU."
    )
    dtype: str = setting(
        Choice(["auto", "bfloat16", "float16", "float32"]),
        "auto",
        "auto is bfloat16, or float16 on GPUs without bfloat16.",
    )
    quantization: str | None = setting(
        Choice(["int8"]), None, "Quantize the weights as they load. For CPUs only."
    )
    kernels: str = setting(
        Choice(["auto", *_CPU_KERNELS, "torch", "triton"]),
        "auto",
        "auto picks the fastest kernels that the device supports.",
    )
    threads: int | None = setting(
        COUNT, None, "Compute threads in each encoder and decoder. By default, one per core."
    )
    deterministic: bool = setting(
        bool, False, "Make results independent of the batch on GPUs, as they are on CPUs."
    )


@dataclass(frozen=True, kw_only=True)
class EncoderPoolSettings:
    encoder: str = setting(
        str, "127.0.0.1:50052", f"The encoders' {POOL_HELP}", set_by_launcher=True
    )


@dataclass(frozen=True, kw_only=True)
class SpoolSettings:
    spool_dir: str | None = setting(
        Path(exists=True, file_okay=False, writable=True),
        None,
        "The folder for uploaded media. By default, the system's temporary folder.",
    )
