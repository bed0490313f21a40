"""The chart of docs/performance.md."""


def draw(ratios, path):
    """`ratios` maps a workload's title to how many times faster it ran, and its target or None."""
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.42 * len(ratios) + 1), layout="constrained")
    titles = [title.replace("`", "") for title in ratios]
    measured, targets = zip(*ratios.values(), strict=True)
    bars = axes.barh(titles, measured, color="#4c78a8", height=0.6, label="measured")
    axes.scatter(targets, titles, marker="|", s=260, color="#222", zorder=3, label="target")
    ends = [max(ratio, target or 0) for ratio, target in ratios.values()]
    for bar, ratio, end in zip(bars, measured, ends, strict=True):
        axes.text(end + 0.3, bar.get_center()[1], f"{ratio:.1f}×", va="center")
    axes.set_xlim(0, max(ends) * 1.12)
    axes.set_xlabel("times faster than LangGraph")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100, metadata={"Software": None})
