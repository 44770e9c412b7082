"""``predict_loader``: the loop, and the folder that it can write to."""
