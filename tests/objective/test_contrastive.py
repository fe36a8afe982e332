import torch
from open_clip import ClipLoss
from torch.nn.functional import cross_entropy, normalize

from fairray.objective.contrastive import contrastive_losses
from fairray.objective.zero_shot import decision_margins, label_losses

SCALE = torch.tensor(14.0, dtype=torch.float64)


def unit_vectors(seed, rows):
    return normalize(
        torch.randn(rows, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)), dim=1
    )


def test_with_distinct_texts_it_is_open_clips_loss():
    images, texts = unit_vectors(0, 12), unit_vectors(1, 12)
    ours = contrastive_losses(images, texts, SCALE, torch.arange(12)).mean()
    torch.testing.assert_close(ours, ClipLoss()(images, texts, SCALE))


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


def test_a_margin_is_against_the_best_other_class():
    assert decision_margins(torch.tensor([[5.0, 2.0, 1.0]])).tolist() == [[3, -3, -4]]


def test_rows_without_a_label_add_nothing_to_the_label_loss():
    logits, labels = unit_vectors(0, 4), torch.tensor([1, -1, 0, -1])
    torch.testing.assert_close(label_losses(logits, labels).mean(), cross_entropy(logits[::2], labels[::2]))
