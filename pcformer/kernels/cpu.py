"""What this CPU is fast at. Its features decide, never a timing, so that a run repeats bit for bit.

With ATEN_CPU_CAPABILITY=avx2, a newer x86 CPU counts as one that has AVX2 alone.
"""

import torch

from pcformer.threads import keep_to_usable_cores

keep_to_usable_cores()

_FEATURES = torch.cpu.get_capabilities()
_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

NAME = str(_FEATURES.get("cpu_name") or _FEATURES["architecture"])

HAS_BF16 = bool(_AVX512 and _FEATURES.get("avx512_bf16"))
"""Whether it multiplies bfloat16 itself. Emulated, bfloat16 is up to 50 times slower than float32."""

PREFERS_ONEDNN = bool(_AVX512 and _FEATURES.get("sse4a"))
"""Whether oneDNN beats MKL, which torch uses for float32. MKL leaves AVX-512 unused on AMD, which alone has SSE4a."""
