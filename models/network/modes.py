"""Changes how layers train. Do so before building the optimizer or `DataParallel`, which note the parameters."""

from paddle import nn


def freeze(layer: nn.Layer) -> None:
    """Keep all of a layer's weights and statistics as they are."""
    freeze_batch_norm(layer)
    for parameter in layer.parameters():
        parameter.stop_gradient = True


def freeze_batch_norm(model: nn.Layer) -> None:
    """Make every BatchNorm a fixed affine map of its stored statistics, in training mode too."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, nn.BatchNorm2D):
            layer._use_global_stats = True  # Paddle offers this switch only in the constructor
            layer.weight.stop_gradient = layer.bias.stop_gradient = True


def synchronise_batch_norm(model: nn.Layer) -> None:
    """Take statistics over all ranks. Paddle's own conversion of a whole model would thaw the frozen layers."""
    for parent in model.sublayers(include_self=True):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.BatchNorm2D) and not layer._use_global_stats:
                parent.add_sublayer(name, nn.SyncBatchNorm.convert_sync_batchnorm(layer))
