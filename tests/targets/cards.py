"""The cards that kernels are compiled for."""

# The most shared memory that one program may have, by compute capability.
SHARED_KIB = {90: 227, 89: 99, 80: 163, 86: 99, 120: 99, 100: 227, 103: 227, 75: 64}
