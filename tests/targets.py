"""Values of ALIQUOT_MAX_TARGET for this kind of processor. A cap above what it has is harmless."""

import platform

TARGETS = {"x86_64": ["sse4", "avx2", "avx512_vnni"], "aarch64": ["neon", "neon_dot"]}.get(
    platform.machine(), ["portable"]
)
LEAST_TARGET = TARGETS[0]
