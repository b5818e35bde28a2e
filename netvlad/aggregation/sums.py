"""The sums behind VLAD, and NetVLAD's backward pass.

Shapes: B images, N descriptors an image, D channels, K words, S sides (1 or 2).
"""

from typing import Any

import torch
from torch import Tensor


def inverse_norms_of(x: Tensor) -> Tensor:
    """(B, N, 1), or 0 for a zero descriptor. Scaling the small side of each product by these spares a copy of x."""
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (norms > 0) / norms.clamp_min(1e-10)


def centre_on_image(x: Tensor) -> Tensor:
    """Descriptors (..., N, D) at unit length, less the mean of their image's. Zero descriptors stay zero."""
    inverse_norms = inverse_norms_of(x)
    units, is_real = x * inverse_norms, inverse_norms.sign()
    mean = units.sum(-2, keepdim=True) / is_real.sum(-2, keepdim=True).clamp_min(1)
    return units - is_real * mean


def burstiness(u: Tensor) -> Tensor:
    """(B, N, 1): about how many of its image's unit descriptors (B, N, D) each one resembles, itself included.

    That is sum_j (u_i . u_j)^2 = u_i^T (U^T U) u_i. The second form needs no matrix (N, N), so it suits any image size.
    """
    return (u @ (u.mT @ u) * u).sum(2, keepdim=True).clamp_min(1)


def by_side(assignments: Tensor, sides: Tensor | None) -> Tensor:
    """(B, N, K) to (B, N, S * K), by each descriptor's shares (B, N, 2) in the left and the right side."""
    return assignments if sides is None else (sides[..., None] * assignments[:, :, None]).flatten(2)


def word_sums(assignments: Tensor, x: Tensor, inverse_norms: Tensor) -> tuple[Tensor, Tensor]:
    """For each word, the sum of its unit descriptors (B, K, D) and their number (B, K, 1)."""
    return (assignments * inverse_norms).mT @ x, assignments.mT @ inverse_norms.sign()


def soft_assign(x: Tensor, inverse_norms: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The assignments (B, N, K) of descriptors (B, N, D) by a weight (K, D), and their logits before the bias (K,)."""
    logits = x @ weight.T.expand(x.shape[0], -1, -1) * inverse_norms
    biased = logits if bias is None else logits + bias
    return biased.softmax(2), logits


class SoftSums(torch.autograd.Function):
    """`word_sums` of `soft_assign`, with the gradient for x written in one pass. Autograd makes three, and adds them.

    For descriptor i, word k and side s, with h_is the descriptor's share in that side:

        u_i  = x_i / |x_i|          z_ik = w_k . u_i            a_ik = softmax_k(z_ik + b_k)
        V_sk = sum_i h_is a_ik u_i  n_sk = sum_i h_is a_ik

    Given the loss's gradients dV and dn:

        (1)  g_ik = a_ik dL/da_ik = sum_s h_is a_ik (dV_sk . u_i + dn_sk)
        (2)  dz_ik = g_ik - a_ik sum_j g_ij                         through the softmax
        (3)  du_i = sum_sk h_is a_ik dV_sk + sum_k dz_ik w_k
        (4)  dx_i = (du_i - (du_i . u_i) u_i) / |x_i|               through the normalisation
        (5)  dw_k = sum_i dz_ik u_i,  db_k = sum_i dz_ik
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sides: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """V (B, S * K, D) and n (B, S * K, 1), from x (B, N, D), w (K, D), b (K,) and h (B, N, 2)."""
        inverse_norms = inverse_norms_of(x)
        assignments, logits = soft_assign(x, inverse_norms, weight, bias)
        sided = by_side(assignments, sides)
        ctx.save_for_backward(x, weight, inverse_norms, assignments, sided, logits)
        return word_sums(sided, x, inverse_norms)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_sums: Tensor, d_counts: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        """dx, dw and db from dV and dn. In the equations, `sided` is h a and `logits` is z."""
        x, weight, inverse_norms, assignments, sided, logits = ctx.saved_tensors
        words = len(weight)
        with torch.autocast(x.device.type, enabled=False):
            d_sums_dot_u = x @ d_sums.mT * inverse_norms  # dV_sk . u_i
            d_sided = d_sums_dot_u + inverse_norms.sign() * d_counts.mT  # the sign is 0 for padding
            d_log_assignments = (sided * d_sided).unflatten(2, (-1, words)).sum(2)  # (1)
            d_logits = d_log_assignments - assignments * d_log_assignments.sum(2, keepdim=True)  # (2)

            # (3) is one product, already divided by |x|.
            coefficients = torch.cat([sided, d_logits], 2) * inverse_norms
            vectors = torch.cat([d_sums, weight.expand(len(x), -1, -1)], 1)
            d_x = torch.bmm(coefficients, vectors, out=torch.empty_like(x))

            # (4): by (3), du_i . u_i = sum_sk h_is a_ik (dV_sk . u_i) + sum_k dz_ik z_ik, whose terms are at hand.
            d_u_dot_u = (sided * d_sums_dot_u).sum(2, keepdim=True) + (d_logits * logits).sum(2, keepdim=True)
            d_x.addcmul_(x, d_u_dot_u * inverse_norms.square(), value=-1)

            d_weight = (coefficients[..., -words:].mT @ x).sum(0)  # (5)
            d_bias = d_logits.sum((0, 1)) if ctx.needs_input_grad[2] else None
        return d_x, d_weight, d_bias, None
