import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, embedding

import fastrec
from fastrec.data.mind import Clicks, collate
from fastrec.data.mind.packed import Packed
from fastrec.models.naml import NAML, click_loss
from fastrec.training import Runtime, Stepper
from fastrec.training.naml.scoring import Scorer
from fastrec.training.transfer import to_device
from tests.support.mind import small_mind

LEXICON, TRAIN, _ = small_mind()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def small_model(**options):
    torch.manual_seed(0)
    return NAML(LEXICON.vocab_size, 19, 271, **{"dim": 12, "filters": 17, "hidden": 9, "dropout": 0.0} | options)


def awkward_articles():
    """Article 0 has no view at all, 1 only a title, 2 no title."""
    articles = TRAIN.articles

    def without(texts, rows):
        return Packed.of_lists([[] if row in rows else texts[row] for row in range(len(texts))])

    known = np.arange(len(articles)) > 1
    texts = {"title": without(articles.title, (0, 2)), "body": without(articles.body, (0, 1))}
    return replace(articles, category=articles.category * known, subcategory=articles.subcategory * known, **texts)


def paper_scores(model, articles, histories, candidates):
    """One article and one user at a time, with no fastrec layer."""

    def attend(pool, rows):
        if len(rows) == 0:
            return torch.zeros(17, dtype=torch.float64)
        rows = torch.stack(list(rows))
        return torch.softmax(pool.proj(rows).tanh() @ pool.query, 0) @ rows

    def encode(number):
        views = []
        for encoder, tokens in (model.title, articles.title[number]), (model.body, articles.body[number]):
            if len(tokens):
                words, conv = embedding(torch.tensor(tokens), model.words.weight), encoder.cnn.convs[0]
                views.append(attend(encoder.pool, conv1d(words.T, conv.weight, conv.bias, padding="same").relu().T))
        for view, ids in (model.category, articles.category), (model.subcategory, articles.subcategory):
            if ids[number]:
                views.append(view(torch.tensor(ids[number])))
        return attend(model.view_pool, views)

    users = [attend(model.user_pool, [encode(number) for number in history]) for history in histories]
    return torch.stack(
        [torch.stack([encode(n) @ user for n in row]) for user, row in zip(users, candidates, strict=True)]
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("per_position", [False, True])
def test_scores_and_gradients_match_the_paper(per_position, device):
    model, articles = small_model(per_position_dropout=per_position), awkward_articles()
    exact = copy.deepcopy(model).double()
    histories, candidates = [[0, 1, 2, 5, 5], [], [7]], np.array([[5, 0, 9], [3, 4, 4], [1, 2, 7]])
    batch = collate(articles, Packed.of_lists(histories), candidates, deduplicate=not per_position)
    scores, expected = model.to(device)(to_device(batch, device)), paper_scores(exact, articles, histories, candidates)
    torch.testing.assert_close(scores.double().cpu(), expected, rtol=1e-4, atol=1e-6)

    (scores.sin().sum().cpu() + expected.sin().sum()).backward()
    for (name, ours), theirs in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert (ours.grad.to_dense().cpu() - theirs.grad).norm() < 1e-3 * theirs.grad.norm(), name

    served = Scorer(model.eval(), articles, Runtime.alone(device))(*map(Packed.of_lists, (histories, candidates)))
    np.testing.assert_allclose(served, expected.detach().flatten(), rtol=1e-4, atol=1e-6)


def test_a_batch_with_no_text_and_no_history_still_gives_every_parameter_a_gradient():
    model = small_model(dropout=0.2)
    click_loss(model, collate(awkward_articles(), Packed.of_lists([[]]), np.array([[0, 0]]))).backward()
    assert all(parameter.grad.to_dense().eq(0).all() for parameter in model.parameters())


@pytest.mark.parametrize("per_position", [False, True])
def test_dropout_is_drawn_per_article_or_per_position(per_position):
    model = small_model(dropout=0.3, per_position_dropout=per_position)
    batch = collate(TRAIN.articles, Packed.of_lists([[1, 2]]), np.array([[5, 5]]), deduplicate=not per_position)
    first, again = model(batch)[0], model(batch)[0]
    assert (first[0] != first[1]) == per_position
    assert first[0] != again[0]
    assert torch.equal(model.eval()(batch), model(batch))


def loss_curve(device="cpu", dtype="fp32"):
    clicks, step = Clicks(TRAIN), Stepper(small_model(), click_loss, 0.005, Runtime.alone(device, dtype))
    samples = np.random.default_rng(0).choice(len(clicks), (50, 16))
    return torch.stack([step(to_device(clicks.batch(row, 0), device)) for row in samples]).cpu()


@pytest.mark.parametrize("device", DEVICES)
def test_the_fused_backend_follows_the_reference_for_fifty_steps(device):
    with fastrec.backend("reference"):
        expected = loss_curve()
    with fastrec.backend("numba" if device == "cpu" else "triton"):
        fused, mixed = loss_curve(device), loss_curve(device, "bf16")
    assert expected[-10:].mean() < 0.9 * expected[:10].mean()
    torch.testing.assert_close(fused, expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(mixed, expected, rtol=0.05, atol=0)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    clicks, step = Clicks(TRAIN), Stepper(small_model(dropout=0.2), click_loss, 0.005, Runtime.alone("cuda", "bf16"))
    step(to_device(clicks.batch(np.arange(16), 0), "cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(to_device(clicks.batch(np.arange(16, 32), 0), "cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_an_article_is_encoded_once_however_often_it_is_scored(monkeypatch):
    model, counts = small_model().eval(), []
    encode = model.encode_articles
    monkeypatch.setattr(model, "encode_articles", lambda b: counts.append(len(b.views.offsets) - 1) or encode(b))
    scorer = Scorer(model, TRAIN.articles, Runtime())
    scorer(Packed.of_lists([[1, 2], [2, 3]]), Packed.of_lists([[3, 4], [4, 1]]))
    scorer(Packed.of_lists([[1]]), Packed.of_lists([[4, 9]]))
    assert counts == [4, 1]
