"""A run's ratios and shares of the ceiling as bar charts."""

from pathlib import Path

from bench.results import Record, comparisons


def plot_ratios(record: Record, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    results = [row for row in comparisons(record["cases"]) if row.ratio and row.topic != "overhead"]
    names = [row.name for row in results]
    ratios = [row.graphed_ratio or row.ratio or 0 for row in results]
    machine = record["machine"]
    figure = Figure(figsize=(11, 1.2 + 0.22 * len(results)), layout="constrained")
    speed, share = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))

    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    bars = speed.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    speed.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=2, fontsize=8)
    speed.set_xscale("log", base=2)
    speed.set_xlim(min([1, *ratios]) / 1.5, max([2, *ratios]) * 1.5)
    speed.set_ylim(len(results), -1)
    speed.xaxis.set_major_formatter("{x:g}x")
    graphed = ", graphed where both were" if any(row.graphed_ratio for row in results) else ""
    speed.set_xlabel(f"the fastest peer's time over ours{graphed}")
    speed.tick_params(axis="y", labelsize=8)

    share.barh(names, [100 * (row.share_of_ceiling or 0) for row in results], color="tab:gray")
    share.set(xlabel="% of the ceiling", xlim=(0, 100))
    figure.suptitle(f"The torch path on {machine['CPU']}" if machine["GPU"] == "none" else machine["GPU"])
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bench"}):  # small, and stable in git
        figure.savefig(path, metadata={"Date": None, "Creator": None})
