"""Plot the reward and approxkl of every run that has a tag.

python examples/plot_sweep.py lr-sweep sweep.png    # needs pandas and matplotlib
"""

import sys

import matplotlib.pyplot as plt

import rlvitals as rv

METRICS = ["reward", "approxkl"]

tag, picture = sys.argv[1:]
client = rv.Client()
runs = [run for run in client.runs() if tag in run["tags"]]
if not runs:
    sys.exit(f"No run has the tag {tag!r}. Give it to each run's reporter, as tags=[{tag!r}].")
table = client.frame(runs, METRICS)

figure, axes = plt.subplots(1, len(METRICS), figsize=(11, 4), layout="constrained")
for metric, axis in zip(METRICS, axes, strict=True):
    for run, rows in table.groupby("run"):
        reported = rows.dropna(subset=metric)
        axis.plot(reported["step"], reported[metric], label=run)
    axis.set(xlabel="step", title=metric)
axes[0].legend()
figure.savefig(picture)

print("Mean reward over each run's last 10 steps:")
print(table.dropna(subset="reward").groupby("run").tail(10).groupby("run")["reward"].mean())
