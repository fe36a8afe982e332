import pytest
import torch
from open_clip import ClipLoss
from open_clip.loss import SigLipLoss
from torch.nn.functional import cross_entropy, normalize

from fairray.evaluation.tasks import Multiclass
from fairray.objective import losses
from fairray.objective.losses import contrastive_losses, sigmoid_losses

SCALE = torch.tensor(14.0, dtype=torch.float64)


def unit_vectors(seed, rows):
    return normalize(
        torch.randn(rows, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)), dim=1
    )


def test_with_distinct_texts_it_is_open_clips_loss():
    images, texts = unit_vectors(0, 12), unit_vectors(1, 12)
    ours = contrastive_losses(images, texts, SCALE, torch.arange(12)).mean()
    torch.testing.assert_close(ours, ClipLoss()(images, texts, SCALE))


@pytest.mark.parametrize("tile_entries", [1, 60, 144])
@pytest.mark.parametrize("scale", [14.0, 100.0])
def test_tiles_give_the_dense_losses_and_gradients(tile_entries, scale, monkeypatch):
    monkeypatch.setitem(losses.TILE_ENTRIES, "cpu", tile_entries)
    ids, weights = torch.tensor([0] * 6 + [1, 2, 3, 3, 4, 0]), torch.arange(12.0).double()
    images, texts, scale = leaves = [
        leaf.requires_grad_() for leaf in (unit_vectors(0, 12), unit_vectors(1, 12), SCALE.new_tensor(scale))
    ]
    logits = (scale * images @ texts.T).masked_fill((ids[:, None] == ids).fill_diagonal_(False), -torch.inf)
    dense = sum(cross_entropy(each, torch.arange(12), reduction="none") for each in (logits, logits.T)) / 2
    tiled = contrastive_losses(images, texts, scale, ids)
    torch.testing.assert_close(tiled, dense)
    torch.testing.assert_close(*(torch.autograd.grad(losses, leaves, weights) for losses in (tiled, dense)))


def test_no_operation_sees_a_matrix_of_the_batch_by_the_batch():
    images = unit_vectors(0, 2048).requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as seen:
        contrastive_losses(images, unit_vectors(1, 2048), SCALE, torch.arange(2048)).mean().backward()
    sizes = [torch.Size(shape).numel() for event in seen.events() for shape in event.input_shapes]
    assert max(sizes) == losses.TILE_ENTRIES["cpu"] < 2048**2


def test_a_rows_loss_is_as_if_the_others_with_its_text_were_absent():
    ids = torch.tensor([0, 0, 1, 2, 0])
    images, texts = unit_vectors(0, 5), unit_vectors(1, 3)[ids]
    kept = [0, 2, 3]
    alone = contrastive_losses(images[kept], texts[kept], SCALE, ids[kept])
    torch.testing.assert_close(contrastive_losses(images, texts, SCALE, ids)[0], alone[0])


def test_a_batch_of_one_text_has_no_loss_and_a_finite_gradient():
    images = unit_vectors(0, 4).requires_grad_()
    loss = contrastive_losses(images, unit_vectors(1, 1).expand(4, -1), SCALE, torch.zeros(4)).mean()
    loss.backward()
    assert loss == 0 and images.grad.isfinite().all()


@pytest.mark.parametrize("tile_entries", [1, 60, 144])
def test_with_distinct_texts_the_sigmoid_loss_and_its_gradients_are_open_clips(tile_entries, monkeypatch):
    monkeypatch.setitem(losses.TILE_ENTRIES, "cpu", tile_entries)
    scale, bias = SCALE.new_tensor(117.3), SCALE.new_tensor(-12.9)
    # open_clip sums in float32.
    leaves = [
        leaf.float().requires_grad_() for leaf in (unit_vectors(0, 12), unit_vectors(1, 12), scale, bias)
    ]
    ours, theirs = sigmoid_losses(*leaves, torch.arange(12)).mean(), SigLipLoss()(*leaves)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in (ours, theirs)))


def test_a_rows_sigmoid_loss_is_as_if_the_others_with_its_text_were_absent():
    ids, kept, bias = torch.tensor([0, 0, 1, 2, 0]), [0, 2, 3], SCALE.new_tensor(-1)
    images, texts = unit_vectors(0, 5), unit_vectors(1, 3)[ids]
    alone = sigmoid_losses(images[kept], texts[kept], SCALE, bias, ids[kept])
    torch.testing.assert_close(sigmoid_losses(images, texts, SCALE, bias, ids)[0], alone[0])


def test_a_margin_is_against_the_best_other_class():
    assert Multiclass("abc").margins(torch.tensor([[5.0, 2.0, 1.0]])).tolist() == [[3, -3, -4]]


def test_rows_without_a_label_add_nothing_to_the_label_loss():
    logits, labels = unit_vectors(0, 4), torch.tensor([1, -1, 0, -1])
    torch.testing.assert_close(
        Multiclass("abc").label_losses(logits, labels).mean(), cross_entropy(logits[::2], labels[::2])
    )
