"""What the pass knows about each primitive, by the name that `Node.name` gives it.

Each column of the table becomes a set below, whose comment says what an x means.
"""

_TABLE = """
name                  early  hosts  moves  loads  free  range  gains  bytes  picks  nan  label
resize                x      x      .      x      .     .      .      x      .      x    resize
fused_resize          x      x      .      .      .     .      .      x      .      .    resize
_resize               x      x      .      x      .     .      .      .      .      .    jax.image.resize
conv_general_dilated  x      x      .      x      .     .      x      .      .      .    convolution
dot_general           x      x      .      x      .     .      x      .      .      .    matmul
integer_convolution   x      x      .      .      .     .      .      .      .      .    int8 convolution
integer_matmul        x      x      .      .      .     .      .      .      .      .    int8 matmul
reduce_window_max     x      x      .      .      .     .      x      .      x      .    max pool
reduce_window_min     x      x      .      .      .     .      x      .      x      .    min pool
reduce_window_sum     x      x      .      .      .     .      .      .      .      .    sum pool
integer_pool          x      x      .      .      .     .      .      .      .      .    integer pool
reduce_max            x      x      .      .      .     .      x      x      .      .
reduce_min            x      x      .      .      .     .      x      x      .      .
reduce_sum            x      x      .      .      .     .      .      .      .      .
reduce_prod           .      x      .      .      .     .      .      .      .      .
cumsum                .      x      .      .      .     .      .      .      .      .
reshape               x      .      .      .      .     x      .      x      x      x
squeeze               x      .      .      .      .     x      .      x      x      x
broadcast_in_dim      x      .      .      .      x     x      .      x      .      x
transpose             x      x      x      .      .     x      .      x      x      x
rev                   x      x      x      .      .     x      .      x      x      x
slice                 x      x      x      .      .     x      .      x      x      x
split                 x      .      x      .      .     x      .      x      .      .
dynamic_slice         .      x      x      .      .     .      .      x      .      .
gather                .      x      x      .      .     .      .      x      .      .
concatenate           x      x      x      .      .     x      .      x      x      x
stack                 x      x      x      .      .     .      .      .      .      .
pad                   x      x      .      .      .     x      .      x      .      x
dynamic_update_slice  .      x      .      .      .     .      .      .      .      .
scatter               .      x      .      .      .     .      .      .      .      .
scatter-add           .      x      .      .      .     .      .      .      .      .
iota                  x      .      .      .      .     .      .      .      .      .
relu                  .      .      .      .      .     .      .      x      .      .
reorder               x      .      .      .      x     .      .      .      .      .
device_put            .      .      .      .      x     .      .      .      .      .
sharding_constraint   .      .      .      .      x     .      .      .      .      .
reshard               .      .      .      .      x     .      .      .      .      .
"""
_HEADER, *_LINES = _TABLE.strip().splitlines()
_COLUMNS = _HEADER.split()
_ROWS = [dict(zip(_COLUMNS, line.split(maxsplit=len(_COLUMNS) - 1), strict=False)) for line in _LINES]


def _marked(column: str) -> frozenset[str]:
    return frozenset(row["name"] for row in _ROWS if row[column] == "x")


# The ops that do a network's real work, with the word that reports use for each.
ANCHORS = {row["name"]: row["label"] for row in _ROWS if "label" in row}
# Like elementwise ops, these give the same result on every run and platform, so they may run at trace time.
COMPUTABLE = _marked("early")
# Like elementwise ops, these can apply an op to each value that they store.
HOSTS_POST_OPS = _marked("hosts")
# These move data, and XLA fuses an elementwise producer into them.
MOVERS = _marked("moves")
# XLA fuses nothing into these, so their operand is stored in any case.
READS_MEMORY = _marked("loads")
# Reports do not count these as a pass over the data.
UNCOUNTED = _marked("free")
# Each element of the result is one of an operand's, and no operand is an index.
KEEPS_RANGE = _marked("range")
# These are faster on 8-bit data.
GAINS_FROM_BYTES = _marked("gains")
# A dequantization can move past these, on its way to one that gains.
CARRIES_BYTES = _marked("bytes")
# These give the same integers whether their input is quantized or their result. Stored calibrations rely on
# this set as it is.
SELECTIONS = _marked("picks")
# Running one of these on NaNs and zeros shows where a NaN goes.
MOVES_NANS = _marked("nan")

RESIZES = ("resize", "fused_resize")
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
PRODUCTS = ("conv_general_dilated", "dot_general")
INTEGER_LAYERS = ("integer_convolution", "integer_matmul")
# With how each combines its elements
POOLS = {"reduce_window_max": "max", "reduce_window_min": "min", "reduce_window_sum": "sum"}
REDUCTIONS = {"reduce_max": "max", "reduce_min": "min", "reduce_sum": "sum"}
# These are jits in a jaxpr, and stay whole.
JITTED_ANCHORS = ("_resize", "integer_pool")
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")

COMMUTATIVE = frozenset({"add", "mul", "max", "min", "and", "or", "xor", "eq", "ne"})
ONE_SIDED_CLAMPS = ("max", "min", "relu", "jaxops.maximum", "jaxops.minimum")
CLAMPS = (*ONE_SIDED_CLAMPS, "relu6", "clip", "clamp", "jaxops.activation")
# These keep every NaN, and make none from finite numbers.
NAN_SAFE_STEPS = frozenset(
    """abs add clamp convert_element_type copy cos erf erfc logistic max min mul neg sin square sub
    tanh""".split()  # noqa: SIM905
)
# So do these, although their steps include a choice, a quotient or an exponential.
NAN_SAFE_ACTIVATIONS = frozenset(
    """celu elu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid logaddexp mish selu
    softplus""".split()  # noqa: SIM905
)
