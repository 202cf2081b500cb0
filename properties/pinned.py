"""Cases that every run tries, whatever the seed: the sizes and values at which kernels and solvers change paths.

They are also the test vectors.
"""

from .cases import Classes, Hidden, Tokens, Triplet

FITS = [
    Triplet(),
    Triplet(dim=1, rows=5, gate=0.5),
    Triplet(dim=5, rows=1),
    Triplet(dim=2, rows=3, gamma=0.5),
    Triplet(dim=3, rows=3, gamma=0.7, gate=0.5),
    Triplet(dim=4, rows=9, gamma=0.05),
    Triplet(dim=6, rows=20, gamma=1.0),
    Triplet(dim=7, rows=40, gate=0.9),
    Triplet(dim=8, rows=8, spectrum="steep", gamma=0.998),
    Triplet(dim=8, rows=30, spectrum="steep", gamma=0.9997),
    Triplet(dim=9, rows=30, spectrum="tied", gamma=0.5),
    Triplet(dim=12, rows=50, outlier=30.0, gamma=0.998),
    Triplet(dim=6, rows=12, shift=0.002, gamma=0.7),
    Triplet(dim=8, rows=24, shift=0.05, gate=0.5),
    Triplet(dim=8, rows=24, scale=0.002),
    Triplet(dim=8, rows=24, scale=1500.0, gate=0.5),
    Triplet(dim=16, rows=64, scale=30.0, gate=None),
    Triplet(dim=16, rows=100, spectrum="steep", gamma=0.998, gate=0.5),
    Triplet(dim=20, rows=2100, gamma=0.8, gate=0.5),
    Triplet(dim=4, rows=5000, gamma=0.8, gate=0.5),
    Triplet(dim=24, rows=5, gamma=1.0),
    Triplet(dim=32, rows=16, spectrum="deficient", gamma=1.0),
    Triplet(dim=33, rows=257, gamma=0.96),
    Triplet(dim=64, rows=497, spectrum="steep", gamma=0.998, scale=4.0, gate=None),
    Triplet(dim=64, rows=20, gamma=0.85),
    Triplet(dim=80, rows=130, gamma=0.99, gate=0.5),
    Triplet(dim=96, rows=100, spectrum="gapped"),
    Triplet(dim=128, rows=677, gamma=0.998, gate=0.5),
    Triplet(dim=192, rows=70, gamma=0.7),
    Triplet(dim=256, rows=300, gamma=0.98, gate=0.5),
]

GATES = [
    Triplet(dim=4, rows=6, signal="none"),
    Triplet(dim=16, rows=40, signal="none", gate=None),
    Triplet(dim=3, rows=4, scale=0.0),
    Triplet(dim=8, rows=30, signal="rounding"),
    Triplet(dim=64, rows=100, signal="rounding", scale=300.0),
    Triplet(dim=5, rows=8, signal="unrelated"),
    Triplet(dim=6, rows=20, gate=0.98),
    Triplet(dim=6, rows=20, gate=1.02),
    Triplet(dim=12, rows=50, gate=2.0),
    Triplet(dim=8, rows=16, gate=30.0),
    Triplet(dim=16, rows=497, shift=0.3, gate=None),
]

EDITS = [
    Tokens(),
    Tokens(dim=4, length=3, mask="empty"),
    Tokens(dim=3, batch=2, length=1, heads=2, gain=0.4),
    Tokens(dim=4, batch=4, length=4, heads=4, mask="scattered"),
    Tokens(dim=5, batch=2, length=3, heads=3, mask="ends", gain=-0.3),
    Tokens(dim=7, batch=3, length=9, heads=2, mask="ragged", gain=6.0),
    Tokens(dim=8, batch=2, length=6, heads=5, mask="scattered", gated=True, weight=3.0),
    Tokens(dim=8, length=5, heads=2, gain=0.0),
    Tokens(dim=8, length=5, heads=2, gain=0.004),
    Tokens(dim=8, length=5, heads=2, gain=50.0),
    Tokens(dim=8, length=5, heads=2, gain=-6.0, weight=3.0),
    Tokens(dim=8, length=5, heads=3, gain=6.0, weight=0.01),
    Tokens(dim=12, batch=2, length=5, heads=2, scale=0.001),
    Tokens(dim=12, batch=2, length=5, heads=2, scale=3000.0, gain=0.4),
    Tokens(dim=4, batch=67, length=5, heads=2, mask="scattered"),
    Tokens(dim=4, batch=2, length=4613, heads=1, mask="scattered"),
    Tokens(dim=6, batch=9, length=7, heads=40, mask="ragged", gated=True),
    Tokens(dim=16, batch=2, length=129, heads=2),
    Tokens(dim=32, batch=3, length=300, heads=2, mask="ragged", gain=2.5),
    Tokens(dim=64, batch=2, length=17, heads=3, mask="scattered", gain=0.4, outlier=30.0),
    Tokens(dim=80, batch=2, length=9, heads=2, mask="scattered"),
    Tokens(dim=96, batch=2, length=9, heads=2, mask="ends", gain=1.9),
    Tokens(dim=128, batch=2, length=8, heads=8, mask="scattered", gain=3.0),
    Tokens(dim=200, length=5, heads=1),
    Tokens(dim=256, batch=2, length=24, heads=2, mask="scattered", gain=6.0),
]

CCS_FITS = [
    Classes(),
    Classes(dim=2, rows=3, nuisances=2, target=1),
    Classes(dim=3, rows=1, nuisances=4, target=4),
    Classes(dim=4, rows=6, k=2, unequal=True),
    Classes(dim=4, rows=8, k=2, target=1, r=0.5),
    Classes(dim=5, rows=10, nuisances=3, target=3, k=2, unequal=True),
    Classes(dim=6, rows=20, nuisances=2, k=6, offset=1.0),
    Classes(dim=6, rows=20, nuisances=2, k=5, r=10.0),
    Classes(dim=7, rows=30, nuisances=2, target=2, k=3, r=0.0, offset=4.0),
    Classes(dim=8, nuisances=2, k=3, spectrum="tied"),
    Classes(dim=8, rows=25, nuisances=2, target=1, k=3, r=2.0, scale=0.002),
    Classes(dim=8, rows=25, nuisances=2, target=1, k=3, scale=500.0),
    Classes(dim=4, rows=12, nuisances=2, k=2, spectrum="gapped", offset=1000.0),
    Classes(dim=10, rows=40, nuisances=27, target=20, k=4, unequal=True),
    Classes(dim=12, rows=60, nuisances=3, target=2, k=4, outlier=30.0, unequal=True),
    Classes(dim=6, rows=2100, nuisances=2, k=2, unequal=True, offset=1.0),
    Classes(dim=24, rows=5, nuisances=2, target=1, k=3),
    Classes(dim=24, rows=5, nuisances=2, k=20),
    Classes(dim=64, rows=200, nuisances=6, target=3, k=32, unequal=True, offset=1.0),
    Classes(dim=80, rows=120, nuisances=2, k=70, r=0.5),
    Classes(dim=96, rows=150, nuisances=2, target=1, k=40, spectrum="gapped"),
    Classes(dim=128, rows=60, nuisances=2, target=2, k=1),
    Classes(dim=256, rows=130, nuisances=2, k=32, spectrum="gapped"),
]

ADDS = [
    Hidden(),
    Hidden(dim=3, batch=3, length=3, alpha=0.2, vector_norm=5.0),
    Hidden(dim=5, batch=2, length=1, alpha=-0.5, vector_norm=0.3),
    Hidden(dim=8, length=4, alpha=0.0),
    Hidden(dim=8, length=4, alpha=0.004, vector_norm=2.0),
    Hidden(dim=8, batch=2, length=4, alpha=12.0, vector_norm=3.0),
    Hidden(dim=8, length=4, vector_norm=0.001),
    Hidden(dim=8, length=4, vector_norm=900.0),
    Hidden(dim=8, length=4, scale=0.001),
    Hidden(dim=8, batch=2, length=4, last=0.0),
    Hidden(dim=4, batch=67, length=3, alpha=0.2),
    Hidden(dim=4, batch=2, length=4613),
    Hidden(dim=80, batch=2, length=129, alpha=0.2, vector_norm=20.0),
    Hidden(dim=576, batch=2, length=5, alpha=0.2, vector_norm=20.0, scale=8.0, first=130.0),
    Hidden(dim=4100, length=3, vector_norm=7.0),
]

# For the claims: cases with a clear cut in every precision, so that no seed leaves a claim uncovered.
CLEAR_FITS = [
    Triplet(dim=3, rows=8, spectrum="gapped", gamma=0.7),
    Triplet(dim=6, rows=20, spectrum="gapped", gate=0.5),
    Triplet(dim=64, rows=150, spectrum="gapped"),
]
CLEAR_CCS_FITS = [
    Classes(dim=3, rows=30, nuisances=2, target=1, spectrum="gapped", unequal=True),
    Classes(dim=6, rows=40, nuisances=3, k=2, spectrum="gapped", unequal=True),
    Classes(dim=64, rows=150, nuisances=2, target=2, k=8, spectrum="gapped"),
]
