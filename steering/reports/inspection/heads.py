"""The pictures of a Prism-Δ or SEKA artifact."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from ...artifacts.audit.heads import Heads
from ...artifacts.audit.projections import ProjectionFile
from ...artifacts.inspection import Audit, head_name
from .drawing import THRESHOLD, Picture, as_array, heat_maps, panels, whole_numbers

# By channel: the layers, and D as [L, H].
Shifts = dict[str, tuple[list[int], np.ndarray]]


def head_pictures(file: ProjectionFile, audit: Audit, place: tuple[int, int] | None) -> Iterator[Picture]:
    shifts, delta_min = _shifts(file), file.settings.get("delta_min")
    yield _key_against_value(shifts, delta_min)
    yield _shift_by_layer(shifts, delta_min)
    if audit.kind == "prism":
        yield _map(file, "weight", "The factor w in x + g·w·Px.")
    else:
        yield Picture("Weights", "SEKA has no weights: a head is on or off.")
    yield _map(file, "rank", "How many directions of each head are amplified.")
    yield _projectors(file.channels, place or _telling_head(file.channels, audit))
    yield _directions(file)


def _shifts(file: ProjectionFile) -> Shifts:
    # Both of SEKA's projectors are on keys.
    channels = file.channels if "key" in file.channels else {"key": next(iter(file.channels.values()))}
    grids = {name: as_array({place: head.score for place, head in heads.items()}) for name, heads in channels.items()}
    return {name: (layers, scores) for name, (layers, scores) in grids.items() if not np.isnan(scores).all()}


def _key_against_value(shifts: Shifts, delta_min: float | None) -> Picture:
    title = "Key against Value shift"
    if len(shifts) < 2:
        return Picture(title, f"The file holds no shifts D for {'both channels' if shifts else 'its heads'}.")
    (layers, keys), (_, values) = shifts.values()
    figure, (axis,) = panels(size=(6.4, 4.2))
    dots = axis.scatter(keys, values, c=np.repeat(layers, keys.shape[1]), s=22)
    whole_numbers(figure.colorbar(dots, label="layer").ax.yaxis)
    for line in (axis.axhline, axis.axvline):
        line(delta_min or 0, **THRESHOLD)
    axis.set(xlabel="Key shift D", ylabel="Value shift D")
    caption = f"Each dot is one head. Dashed lines are the threshold δ_min = {delta_min:g}."
    known = np.stack([keys, values])[:, np.isfinite(keys + values)]
    if known.shape[1] > 2 and known.std(1).all():
        caption += f" The two shifts correlate with r = {np.corrcoef(known)[0, 1]:.2f}."
    return Picture(title, caption, figure)


def _shift_by_layer(shifts: Shifts, delta_min: float | None) -> Picture:
    title = "Shift by layer"
    if not shifts:
        return Picture(title, "The file holds no shifts D for its heads.")
    figure, (axis,) = panels()
    for name, (layers, scores) in shifts.items():
        known = np.ma.masked_invalid(scores)
        axis.plot(layers, known.mean(1), marker="o", markersize=3, label=name.capitalize())
        axis.fill_between(layers, known.min(1), known.max(1), alpha=0.15)
    if delta_min is not None:
        axis.axhline(delta_min, label="δ_min", **THRESHOLD)
    _by_layer(axis, "shift D")
    return Picture(title, "The mean over each layer's heads. The band runs from its least to its largest.", figure)


def _by_layer(axis: Axes, label: str) -> None:
    axis.set(xlabel="layer", ylabel=label)
    whole_numbers(axis.xaxis)
    axis.legend()


def _map(file: ProjectionFile, quantity: str, caption: str) -> Picture:
    channels = file.channels.items()
    grids = {name: {place: getattr(h, quantity) or None for place, h in heads.items()} for name, heads in channels}
    broken = {name: [place for place, head in heads.items() if not head.finite] for name, heads in channels}
    caption += " Grey heads are gated." + " A cross marks NaN or infinity." * any(broken.values())
    return Picture(f"{quantity.capitalize()}s", caption, heat_maps(grids, quantity, broken))


def _telling_head(channels: dict[str, Heads], audit: Audit) -> tuple[int, int]:
    """One that failed, or else one that steers in every channel, with the largest shift."""
    faulty = {place for finding in audit.findings if finding.status == "failed" for place in finding.places}

    def interest(place: tuple[int, int]) -> tuple[bool, int, float]:
        steering = {name: heads[place] for name, heads in channels.items() if not heads[place].gated}
        failed = any(head_name(name, *place) in faulty for name in steering)
        return failed, len(steering), sum(head.score or 0 for head in steering.values())

    return max(next(iter(channels.values())), key=interest)


def _projectors(channels: dict[str, Heads], place: tuple[int, int]) -> Picture:
    title = f"The projector of layer {place[0]}, head {place[1]}"
    heads = {name: each[place] for name, each in channels.items() if not each[place].gated}
    if not heads:
        return Picture(title, "The head is gated or not finite; choose another with --head.")
    figure, axes = panels(columns=len(heads), size=(4.5 * len(heads), 3.8))
    for axis, (name, head) in zip(axes, heads.items(), strict=True):
        matrix = head.stored
        limit = np.abs(matrix - np.diag(matrix.diagonal())).max() or 1
        figure.colorbar(axis.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit), extend="max")
        axis.set_title(f"{name.capitalize()}, rank {head.rank} of {len(matrix)}")
        whole_numbers(axis.xaxis, axis.yaxis)
    caption = "The colours span the entries off the diagonal. --head chooses another head."
    if heads.keys() == {"positive", "negative"}:
        overlap = (heads["positive"].projector * heads["negative"].projector).sum()
        caption += f" The two subspaces overlap by tr(P⁺P⁻) = {overlap:.2f}."
    return Picture(title, caption, figure)


def _directions(file: ProjectionFile) -> Picture:
    title, prism = "Directions across heads and layers", file.artifact
    spectra = {name: each.spectrum for name, each in getattr(prism, "channels", {}).items() if each.spectrum}
    if not spectra:
        return Picture(title, "The file does not hold the directions of both Ω⁺ and Ω_Δ; a Prism-Δ file of ours does.")
    order = np.argsort(prism.layers)
    layers, count = np.array(prism.layers)[order], next(iter(spectra.values())).sigma.shape[1]
    views = ["Between the heads of a layer"] * (count > 1) + ["With the next layer"] * (len(layers) > 1)
    if not views:
        return Picture(title, "The file has one head, and so nothing to compare it with.")
    figure, axes = panels(len(spectra), len(views), size=(4.5 * len(views), 2.8 * len(spectra)))
    overlaps = []
    for row, (name, spectrum) in enumerate(spectra.items()):
        _, usable = as_array({place: head.finite for place, head in file.channels[name].items()})
        # A head without signal has no direction.
        usable = (usable > 0) & (spectrum.sigma[..., 0].numpy()[order] > 0)
        positive, delta = (
            np.where(usable[..., None], leading.double().numpy()[order], np.nan)
            for leading in (spectrum.positive_direction, spectrum.basis[..., 0])
        )
        if usable.any():
            overlaps.append(f"{np.abs((positive * delta).sum(-1))[usable].mean():.2f} for {name}s")
        # The two lines may coincide, so the first is the wider.
        for label, directions, width in (("Ω⁺", positive, 3.5), ("Ω_Δ", delta, 1.2)):
            for column, view in enumerate(views):
                cosines = _with_next(directions) if view.startswith("With") else _between_heads(directions)
                means = np.ma.masked_invalid(np.abs(cosines)).mean(1)
                axis = axes[row * len(views) + column]
                axis.plot(layers[: len(means)], means, marker="o", markersize=2 + width, linewidth=width, label=label)
                axis.set(title=f"{name.capitalize()}: {view.lower()}", ylim=(0, 1.03))
                _by_layer(axis, "mean |cosine|")
    caption = (
        "The leading left singular vector of each head, gated ones included. Structure that heads share shows as a "
        f"high cosine; unrelated directions give about {np.sqrt(2 / np.pi / directions.shape[-1]):.2f}."
    )
    if overlaps:
        caption += f" Within a head, the mean |cosine| between the two is {' and '.join(overlaps)}."
    return Picture(title, caption + " With one KV head, a layer has no pair of heads." * (count == 1), figure)


def _between_heads(directions: np.ndarray) -> np.ndarray:
    """`[L, H, d]` to `[L, pairs]`."""
    return (directions @ directions.mT)[:, *np.triu_indices(directions.shape[1], 1)]


def _with_next(directions: np.ndarray) -> np.ndarray:
    """`[L, H, d]` to `[L − 1, H]`: each head with the head of its number."""
    return (directions[:-1] * directions[1:]).sum(-1)
