"""CIFAR-100 with SAM. For your own images, copy `train.py`, `models.py` and `augment.py`."""
