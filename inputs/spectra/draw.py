"""Draw the figures of docs/spectrum.md: python inputs/spectra/draw.py RUNS_DIRECTORY OUTPUT_DIRECTORY."""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ngvmc_cli.cli.plot_spectrum import draw_spectrum

runs_directory, output_directory = map(Path, sys.argv[1:])
for name in ("chain50", "square16"):
    figure = Figure(layout="constrained")
    draw_spectrum(figure, [(name, json.loads((runs_directory / name / "spectrum.json").read_text()))], None, 0.04)
    if name == "chain50":
        q = np.linspace(0, np.pi, 200)
        figure.axes[0].plot(q, np.pi / 2 * np.sin(q), "c--", linewidth=1, label="(π/2) sin q, des Cloizeaux-Pearson")
        figure.axes[0].plot(q, np.pi * np.sin(q / 2), "c:", linewidth=1, label="π sin(q/2)")
        figure.axes[0].legend(loc="upper left", fontsize="small")
    figure.savefig(output_directory / f"spectrum_{name}.png", dpi=90)
