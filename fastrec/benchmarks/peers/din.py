"""Each library's target attention and DIN, with the defaults of its DIN."""

import contextlib
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrec.benchmarks.peers import load

FIELDS = ("item", "category")


def attention_layer(library: str, dim: int, length: int, **options: Any) -> nn.Module:
    """`options` are arguments of the library's own class."""
    if library == "deepctr":
        defaults = {"embedding_dim": dim, "att_hidden_units": (64, 16), "att_activation": "Dice"}
        return load(library, "layers.sequence").AttentionSequencePoolingLayer(**defaults | options)
    if library == "fuxictr":
        defaults = {"embedding_dim": dim, "attention_units": [64], "hidden_activations": "Dice"}
        return load(library, "pytorch.layers").DIN_Attention(**defaults | options)
    if library == "rechub":
        return load(library, "models.ranking.din").ActivationUnit(dim, **options)
    defaults = {"att_hidden_size": [4 * dim, 256, 256, 256], "activation": "Sigmoid", "return_seq_weight": False}
    return load(library, "model.layers").SequenceAttLayer(torch.arange(length)[None], **defaults | options)


def attention_inputs(library: str, query: Tensor, keys: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """The layer's arguments in order, from query [B, D], keys [B, L, D] and a mask with right padding."""
    return {
        "deepctr": {"query": query[:, None].clone(), "keys": keys, "lengths": mask.sum(1, keepdim=True)},
        "fuxictr": {"query": query, "keys": keys, "mask": mask},
        "rechub": {"keys": keys, "query": query},
        "recbole": {"query": query, "keys": keys, "lengths": mask.sum(1)},
    }[library]


class Din(NamedTuple):
    model: Any
    predict: Callable[[], Tensor]
    step: Callable[[], Any]  # one optimiser step, as the library's trainer takes it; returns the loss


def click_batch(items: Tensor, history: Tensor, categories: int) -> dict[str, Tensor]:
    """Named columns, from the candidates [B] and the histories [B, L] with 0 for padding."""
    batch = {"item": items, "hist_item": history, "length": (history != 0).sum(1)}
    for name in "item", "hist_item":
        batch[name.replace("item", "category")] = (batch[name] % (categories - 1) + 1) * (batch[name] != 0)
    return batch | {"label": (torch.rand(len(items), device=items.device) < 0.5).float()}


def din(library: str, batch: dict[str, Tensor], sizes: dict[str, int], dim: int, optimizer: str = "Adam") -> Din:
    """The library's DIN over items and categories. `sizes` holds the number of ids of each."""
    return {"deepctr": _deepctr, "fuxictr": _fuxictr, "rechub": _rechub}[library](batch, sizes, dim, optimizer)


def _deepctr(batch: dict[str, Tensor], sizes: dict[str, int], dim: int, optimizer: str) -> Din:
    inputs, length = load("deepctr", "inputs"), batch["hist_item"].shape[1]
    columns = [inputs.SparseFeat(name, sizes[name], dim) for name in FIELDS]
    for name in FIELDS:
        history = inputs.SparseFeat(f"hist_{name}", sizes[name], dim, embedding_name=name)
        columns.append(inputs.VarLenSparseFeat(history, length, length_name="length"))
    model = load("deepctr", "models").DIN(columns, list(FIELDS), device=str(batch["item"].device))
    model.compile(optimizer.lower(), "binary_crossentropy")
    x = torch.column_stack([batch[name] for name in model.feature_index]).float()

    def step() -> float:  # `fit` has no method for one step
        predicted = model(x).squeeze(-1)
        model.optim.zero_grad()
        loss = model.loss_func(predicted, batch["label"], reduction="sum") + model.get_regularization_loss()
        loss.backward()
        model.optim.step()
        return loss.item()

    return Din(model, lambda: model(x), step)


def _fuxictr(batch: dict[str, Tensor], sizes: dict[str, int], dim: int, optimizer: str) -> Din:
    features = load("fuxictr", "features").FeatureMap("clicks", "")
    features.labels = ["label"]
    for name in FIELDS:
        table = {"vocab_size": sizes[name], "padding_idx": 0}
        features.features[name] = {"type": "categorical", **table}
        features.features[f"hist_{name}"] = {"type": "sequence", "share_embedding": name, **table}
    layers, device = load("fuxictr", "pytorch.layers"), batch["item"].device

    class FuxiDin(load("fuxictr", "pytorch.models").BaseModel):  # type: ignore[misc]
        """The package has the layers and the trainer, but not the DIN of its model zoo, whose sizes these are."""

        def __init__(self) -> None:
            super().__init__(features, gpu=-1, verbose=0, model_root="", metrics=["AUC"])
            self.device, self._max_gradient_norm = device, 10.0  # `fit` would set the second
            self.embeddings = layers.FeatureEmbeddingDict(features, dim)
            self.attention = attention_layer("fuxictr", 2 * dim, 0)
            self.head = layers.MLP_Block(4 * dim, [512, 128, 64], output_dim=1, output_activation="Sigmoid")
            self.compile(optimizer, "binary_crossentropy", 1e-3)
            self.reset_parameters()
            self.model_to_device()

        def forward(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
            vectors = self.embeddings(self.get_inputs(columns))
            query, keys = (torch.cat([vectors[prefix + name] for name in FIELDS], -1) for prefix in ("", "hist_"))
            interest = self.attention(query, keys, columns["hist_item"] != 0)
            return {"y_pred": self.head(torch.cat([query, interest], -1))}

    model, columns = FuxiDin(), {name: column for name, column in batch.items() if name != "length"}
    return Din(model, lambda: model(columns)["y_pred"], lambda: model.train_step(columns).item())


def _rechub(batch: dict[str, Tensor], sizes: dict[str, int], dim: int, optimizer: str) -> Din:
    kinds = load("rechub", "basic.features")
    targets = [kinds.SparseFeature(name, sizes[name], dim) for name in FIELDS]
    histories = [kinds.SequenceFeature(f"hist_{name}", sizes[name], dim, "concat", name) for name in FIELDS]
    model = load("rechub", "models.ranking").DIN(targets, histories, targets, {"dims": [256, 128]}, {})
    trainer = load("rechub", "trainers").CTRTrainer(model, getattr(torch.optim, optimizer), device=batch["item"].device)

    def step() -> float:
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
            return trainer.train_one_epoch([(batch, batch["label"])])

    return Din(model, lambda: model(batch), step)
