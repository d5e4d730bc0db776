"""Register an adapter for a layer of your own, and train it in a plain PyTorch loop."""

import torch
from torch import nn

import fastrec
from fastrec.adapters import register
from fastrec.nn.functional import attention_pooling

SAMPLES, ITEMS, LENGTH, DIM = 4096, 200, 50, 32


class HistoryAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(DIM, 64)
        self.query = nn.Parameter(0.1 * torch.randn(64))

    def forward(self, x, mask):
        scores = (self.project(x).tanh() @ self.query).masked_fill(~mask, -1e9)
        return ((scores.softmax(1) * mask)[:, :, None] * x).sum(1)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding.from_pretrained(0.1 * torch.randn(ITEMS, DIM), freeze=False, padding_idx=0)
        self.attention = HistoryAttention()

    def forward(self, history, candidate):
        return (self.attention(self.items(history), history != 0) * self.items(candidate)).sum(1)


register(
    HistoryAttention,
    forward=lambda layer, x, mask: attention_pooling(x, layer.project.weight, layer.project.bias, layer.query, mask),
    examples=lambda layer: [(torch.randn(3, 7, DIM), torch.arange(7) < torch.tensor([[7], [0], [3]]))],
)

# Synthetic clicks: a user browses either the odd or the even items, and clicks on candidates of the same kind.
torch.manual_seed(0)
taste, lengths = torch.randint(2, (SAMPLES,)), torch.randint(1, LENGTH + 1, (SAMPLES, 1))
history = (2 * torch.randint(1, ITEMS // 2, (SAMPLES, LENGTH)) + taste[:, None]) * (torch.arange(LENGTH) < lengths)
candidate = torch.randint(2, ITEMS, (SAMPLES,))
clicked = candidate % 2 == taste
*batches, held_out = torch.arange(SAMPLES).split(128)

model = Recommender()
optimizer = torch.optim.Adam(model.parameters(), 0.02)
print(fastrec.accelerate(model))

for batch in batches:
    logits = model(history[batch], candidate[batch])
    optimizer.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(logits, clicked[batch].float()).backward()
    optimizer.step()

with torch.no_grad():
    correct = (model.eval()(history[held_out], candidate[held_out]) > 0) == clicked[held_out]
print(f"Accuracy on held-out synthetic clicks: {correct.float().mean():.3f}")
