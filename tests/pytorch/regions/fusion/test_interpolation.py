import torch.nn.functional as F

from tests.pytorch.regions.fusion.comparing import fused, leaf


def test_interpolation_stays_whole_in_both_passes():
    def resized(x):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(
                x.permute(0, 3, 1, 2), size=(x.shape[1] + 3, 4), mode="bilinear", align_corners=True
            ),
            F.interpolate(x, scale_factor=(1.7, 0.6), mode="bicubic"),
            F.interpolate(x[0], scale_factor=1.3, mode="nearest-exact", recompute_scale_factor=True),
        )

    counts = fused(resized, [leaf(2, 3, 5, 7)], [leaf(3, 4, 6, 11)], dynamic=True)
    assert counts["uncliff.interpolate"] == 8 and not counts["aten._unsafe_index.Tensor"]
