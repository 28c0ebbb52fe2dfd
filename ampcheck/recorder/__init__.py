"""The recorder for real training runs, and the replay of the incidents that it saves.

In the job, `taping.py` notes which calls lead to each loss, and `recorder.py` reads a few numbers
before each update. A healthy step is only observed. At an incident, `capture.py` saves the step.
Where `guard.py` allows it, `player.py` then plays the step on copies, to name the op at once.

In a replay, `rerun.py` plays the saved step on the current code, and `trial.py` judges it.
"""
