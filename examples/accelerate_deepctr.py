"""Train DeepCTR-Torch's DIN as usual, with one more line. Needs `pip install deepctr-torch requests`."""

import numpy as np
from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
from deepctr_torch.models import DIN

import fastrec

SAMPLES, ITEMS, LENGTH = 4096, 200, 50

# Synthetic clicks: a user browses either the odd or the even items, and clicks on candidates of the same kind.
random = np.random.default_rng(0)
taste, lengths = random.integers(2, size=SAMPLES), random.integers(1, LENGTH + 1, SAMPLES)
history = 2 * random.integers(1, ITEMS // 2, (SAMPLES, LENGTH)) + taste[:, None]
history[np.arange(LENGTH) >= lengths[:, None]] = 0
items = random.integers(2, ITEMS, SAMPLES)
features, clicked = {"item": items, "hist_item": history, "length": lengths}, (items % 2 == taste).astype("float32")

columns = [
    SparseFeat("item", ITEMS, 16),
    VarLenSparseFeat(SparseFeat("hist_item", ITEMS, 16, embedding_name="item"), LENGTH, length_name="length"),
]
model = DIN(columns, ["item"], init_std=0.1)
model.compile("adam", "binary_crossentropy", metrics=["auc"])

print(fastrec.accelerate(model))  # the one line

log = model.fit(features, clicked, batch_size=64, epochs=4, validation_split=0.2, verbose=0)
print(f"AUC on held-out synthetic clicks: {log.history['val_auc'][-1]:.3f}")
