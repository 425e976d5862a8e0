"""The operators of SyncBatchNorm for the emulated GPU, on matrices. torch has none for the CPU."""

import torch


def stats(inputs, eps):
    return inputs.mean(0), (inputs.var(0, correction=0) + eps).rsqrt()


def gather_stats(inputs, means, inverse_deviations, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts.unsqueeze(1) / total
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_deviations**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def normalize(inputs, weight, bias, mean, inverse_deviation, eps):
    return (inputs - mean) * inverse_deviation * weight + bias


def reduce_gradients(upstream, inputs, mean, inverse_deviation, weight, *wanted):
    products = (upstream * (inputs - mean)).sum(0)
    return upstream.sum(0), products, products * inverse_deviation, upstream.sum(0)


def gradient_of_inputs(upstream, inputs, mean, inverse_deviation, weight, sums, products, counts):
    shared = (sums + (inputs - mean) * inverse_deviation**2 * products) / counts.sum()
    return (upstream - shared) * inverse_deviation * weight


def register():
    """They last as long as the result does."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm_stats", stats, "PrivateUse1")
    library.impl("batch_norm_gather_stats_with_counts", gather_stats, "PrivateUse1")
    library.impl("batch_norm_elemt", normalize, "PrivateUse1")
    library.impl("batch_norm_backward_reduce", reduce_gradients, "PrivateUse1")
    library.impl("batch_norm_backward_elemt", gradient_of_inputs, "PrivateUse1")
    return library
