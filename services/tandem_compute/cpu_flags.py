"""Which instruction sets this CPU has."""

import torch


def cpu_has(flag: str) -> bool:
    """`flag` is a name from torch.cpu.get_capabilities()."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(flag))
    # torch 2.10 has only these coarser checks. Its AVX-512 check includes the BW instructions,
    # every CPU with AVX2 has FMA3, and every CPU with AMX has its bfloat16 instructions.
    check = {
        "avx2": torch.cpu._is_avx2_supported,
        "fma3": torch.cpu._is_avx2_supported,
        "avx512_f": torch.cpu._is_avx512_supported,
        "avx512_bw": torch.cpu._is_avx512_supported,
        "avx512_vnni": torch.cpu._is_vnni_supported,
        "amx_bf16": torch.cpu._is_amx_tile_supported,
    }[flag]
    return check()
