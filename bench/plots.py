"""A run's ratios and shares of the ceiling as bar charts."""

from pathlib import Path

from bench.results import Record


def plot_ratios(record: Record, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    results = [result for result in record["cases"] if result["ratio"]]
    names, ratios = [result["name"] for result in results], [result["ratio"] for result in results]
    figure = Figure(figsize=(11, 1.2 + 0.22 * len(results)), layout="constrained")
    speed, share = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))

    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    bars = speed.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    speed.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=2, fontsize=8)
    targets = {result["name"]: result["target"] for result in results if result["target"]}
    speed.scatter(list(targets.values()), list(targets), marker="|", color="black")
    speed.set_xscale("log", base=2)
    speed.set_xlim(min([1, *ratios]) / 1.5, max([2, *ratios]) * 1.5)
    speed.set_ylim(len(results), -1)
    speed.xaxis.set_major_formatter("{x:g}x")
    speed.set_xlabel("the fastest peer's time over ours; a tick marks the target")
    speed.tick_params(axis="y", labelsize=8)

    share.barh(names, [100 * (result["share_of_ceiling"] or 0) for result in results], color="tab:gray")
    share.set(xlabel="% of the ceiling", xlim=(0, 100))
    machine = record["machine"]
    figure.suptitle(f"The torch path on {machine['CPU']}" if machine["GPU"] == "none" else machine["GPU"])
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bench"}):  # small, and stable in git
        figure.savefig(path, metadata={"Date": None, "Creator": None})
