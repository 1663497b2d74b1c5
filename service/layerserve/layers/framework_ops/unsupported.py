"""The known ops and experimental layers that cannot be served, each with its reason."""

import re

from layerserve.layers.registry import register_unsupported

_ALTERNATIVES = "Compute it outside the model, or define it with @layerserve.layer and serve with --plugin MODULE"

_KERAS_OPS_BY_REASON = {
    "it runs Python functions, which a file does not contain": (
        "AssociativeScan Cond ForiLoop JVP Map Scan Switch VectorizedMap WhileLoop"
    ),
    "the shape of its result depends on the data": "Bincount CTCDecode Nonzero Unique",
    "complex numbers and Fourier transforms are not implemented as ops": (
        "Angle FFT FFT2 IFFT2 IRFFT ISTFT Imag Isreal Polar RFFT STFT ViewAsComplex ViewAsReal"
    ),
    "matrix decompositions and solvers are not implemented": (
        "Cholesky CholeskyInverse Det Eig Eigh Inv Logdet Lstsq LuFactor MatrixPower MatrixRank Pinv Qr SVD Slogdet "
        "Solve SolveTriangular"
    ),
    "losses and scores are computed by evaluate, not inside a model": (
        "BinaryCrossentropy CTCLoss CategoricalCrossentropy InTopK PSNR SSIM SparseCategoricalCrossentropy"
    ),
    "reductions that skip NaN are not implemented": (
        "Nanargmax Nanargmin Nancumprod Nancumsum Nanmax Nanmean Nanmedian Nanmin Nanpercentile Nanprod Nanquantile "
        "Nanstd Nansum Nanvar"
    ),
    "writes at data-dependent indices are not implemented": (
        "Scatter ScatterUpdate SegmentMax SegmentMin SegmentProd SegmentSum SliceUpdate"
    ),
    "this image transform is not implemented": (
        "AffineTransform ElasticTransform Fold GaussianBlur HSVToRGB MapCoordinates PerspectiveTransform RGBToHSV "
        "ReconstructPatches ScaleAndTranslate SobelEdges Unfold"
    ),
    "this special function is not implemented": "Erfinv Gammainc Gcd I0 Lcm Ldexp Lgamma Nextafter",
    "only the layer of this name is implemented": "AdaptiveAveragePool AdaptiveMaxPool ConvTranspose SeparableConv",
    "this op is not implemented": (
        "AllClose Argpartition CDist ColumnStack Corrcoef Correlate Cov Cross Diag Diagflat Dsplit EmptyLike "
        "FakeQuantWithMinMaxVars Geomspace Histogram Hsplit Inner IsIn Kron Linspace Logspace Meshgrid Outer "
        "Percentile Rearrange SaturateCast SearchSorted Select Trapezoid UnravelIndex Vander Vdot View Vsplit"
    ),
}
for _reason, _names in _KERAS_OPS_BY_REASON.items():
    register_unsupported(*(f"keras.ops.{name}" for name in _names.split()), reason=f"{_reason}. {_ALTERNATIVES}")

register_unsupported(
    *("InstanceProperty", "InstanceMethod", "ClassMethod"),
    reason="it works on a ragged or sparse tensor. Pad the input, and use a mask",
)
register_unsupported(
    *("DynamicEmbedding", "DynamicLookup"),
    reason="its vocabulary changes as it runs. Use StringLookup and Embedding instead",
)
register_unsupported(
    *("LinearModel", "WideDeepModel"),
    reason="it is a subclassed model, whose file contains no layers. Rebuild it as a functional model",
)
register_unsupported("ConvLSTM2DCell", reason="it is served only inside ConvLSTM2D. Use that layer instead of RNN")


# Regular expressions for the names of raw ops.
_GRAPH_OP_PATTERNS_BY_REASON = {
    "it runs Python functions, which a file does not contain": r"(Eager)?PyFunc(Stateless)?",
    "a model may not access files": r"(Read|Write)File|MatchingFiles|(Save|Restore)(V2|Slices?)?|.*(Reader|Dataset).*",
    "non-max suppression is not implemented": r".*NonMaxSuppression.*",
    "decision forests are not neural networks": r"SimpleML.*|BoostedTrees.*",
    "RFFT is the only op on complex numbers that is implemented": r"I?R?FFT(\dD|ND)?|Complex|Conj",
    "quantized arithmetic is not implemented": r"(Uniform)?Quantize.*|Requantiz.*",
    "it is compiled XLA code. Export the model without jax2tf's native serialization": r"XlaCallModule",
}


def get_graph_op_reason(op: str) -> str:
    """Return why the raw op `op`, which has no definition, is rejected."""
    reasons = (reason for reason, pattern in _GRAPH_OP_PATTERNS_BY_REASON.items() if re.fullmatch(pattern, op[:100]))
    return next(reasons, "this op is not implemented")
