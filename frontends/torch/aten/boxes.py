"""torchvision's `roi_align`."""

from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.ops.roi_align import roi_align
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.aten.table import AtenCall, translates
from eggfuse.runtime.dims import Dim
from eggfuse.runtime.types import DType


@translates("torchvision:roi_align")
def _roi_align(
    call: AtenCall,
    x: Term,
    rois: Term,
    scale: float,
    height: Dim,
    width: Dim,
    samples: int,
    aligned: bool,
) -> Term:
    require(x.ndim == 4 and rois.shape[1:] == (5,), "it takes images, and rows of five numbers")
    require(x.dtype.is_float and rois.dtype is x.dtype, "it takes floats of one type")
    images = rois[:, 0]
    # torchvision reads whatever lies there in memory.
    is_known = (images > -1) & (images < x.shape[0])
    call.raises(IndexError, "a box's image is not in the batch", ~is_known)
    (result,), effects = roi_align(
        x,
        rois[:, 1:],
        images.to(DType.int64),
        (height, width),
        scale=scale,
        samples=samples,
        aligned=aligned,
    )
    call.checks += effects
    return result
