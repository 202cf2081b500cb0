"""The claims about the two methods. A check whose id starts with `P1.` is evidence for P1."""

CLAIMS = {
    "P1": "A term shared by H⁺ and H⁻ cancels.",
    "P2": "P keeps the most energy of Ω_Δ that its rank allows.",
    "P3": "Ω⁺u = Ω⁻u gives Ω_Δu = 0.",
    "P4": "uᵀΩ⁺ = uᵀΩ⁻ gives Pu = 0; P3's condition does not.",
    "P5": "P is an orthogonal projector of the least rank that reaches γ.",
    "P6": "P ignores row order, scale and swapping, and follows rotation.",
    "P7": "w is positive and grows with D.",
    "P8": "The edit scales range(P) on marked tokens, and nothing else.",
    "P9": "Attention changes by a routing, a content and a cross term.",
    "C1": "P maximises the target's energy less r times the others'.",
    "C2": "v is the orthogonal projection of δ_t.",
    "C3": "A class's scatter is Σ_c + δ_cδ_cᵀ.",
    "C4": "CCS ignores translation, duplicates and order, and follows rotation and scale.",
    "C5": "The nuisance energy kept does not grow with r.",
    "C6": "A confound is removed below the cut, and kept above it.",
}
