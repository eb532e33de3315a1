"""Every number that decides a verdict. Below each stand its unit and its reason.

Those that only bound the search for a fault's place, or what is shown, stay where they are used.

An *eps* is the gap between 1 and the next float of the type. An element's *scale* is its own size
plus the typical size of the elements that it belongs with. Tables are by bytes per element.
"""

# --- One node ---------------------------------------------------------------------------------
# Shapes, dtypes, integers and booleans must be equal. Floats that are not close are held against
# the op in float64, in units of eps * (|reference| + rms(reference)).

NODE_CLOSE = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-14, 1e-14),
}
"""(rtol, atol): torch.testing.assert_close's, but for float64, where its 1e-7 would pass float32.
The atol shrinks with an output whose rms is below 1."""
NODE_FLOOR = {8: 100, 4: 100, 2: 4, 1: 1}
"""Units: room for another method of computing the op. Narrow floats are computed in float32."""
NODE_TIMES_EAGER = 4
"""Times PyTorch's own error against float64: the runtime need not be better than PyTorch."""
TIMES_BULK_ERROR = 3
"""Times PyTorch's error on all but the JUMPING_SHARE: one element's error speaks for the others
up to here. The largest of a million normal errors is below it; an ill-conditioned one is not."""
TIMES_BULK = 10
"""Times the size of all but the JUMPING_SHARE: the most that an elementwise op's rms counts for."""
LEAST_CAPPED_SCALE = 1.0
"""Absolute value: that cap goes no lower, since runtimes give tails only an absolute precision."""
NODE_NUDGE = {8: 16, 4: 16, 2: 1, 1: 0}
"""Eps of each input: a sum that cancels may be off by as much as such a nudge moves it."""
SLIGHT_TIMES_FLOOR = 20
"""Times NODE_FLOOR: up to here, a kernel behind a right translation is imprecise, not wrong."""
SLIGHT_SHARE_OF_ATOL = 0.1
"""Share of NODE_CLOSE's atol: the same, for kernels that promise only an absolute error."""
CONFIRMING_DRAWS = 2
"""Fresh draws on which wrong floats must repeat: a made-up draw can be ill-conditioned."""
DATA_DEPENDENT_SIZES = (3, 3, 1, 2)
"""Elements, tried in turn for a size that the data decides: PyTorch may reject one of them."""
LOOP_TURNS = 32
"""Turns of a loop in which its nodes are checked: each costs a run. The whole model has all."""
SAME_WRONG_ANSWER = 1e-4
"""Share of the scale: two runtimes this near share a fault, which is then the translation's."""
SAME_WRONG_ANSWER_EPS = 8
"""Eps: the same, where that is more."""

# --- A whole model's output -------------------------------------------------------------------
# A float passes within a share of its scale. Beyond that, it may differ as far as the reference
# moves when it is rounded in other ways.

OUTPUT_SHARE = {8: 1e-6, 4: 1e-3}
"""Share of the scale: what rounding gathers in a deep model, so that no measuring is needed."""
NARROW_OUTPUT_EPS = 1
"""Eps of the scale: a narrower float gets its last digit, and the rest only by measurement."""
NUDGED_OPS = 3
"""Ops that are pushed in one cheap run, after which all others round otherwise by themselves. It
is tried first on errors within the share of the whole output's rms."""
RECTIFIED_SHARE = 0.25
"""Share of the elements at 0: then that run is made ahead, since it will be needed."""
TIMES_TYPICAL_MOVEMENT = 4
"""Standard deviations of an element's movement: sqrt(2 ln n) among n elements, if that is more."""
TIMES_LARGEST_MOVEMENT = 2
"""Times the most that an element, or the whole output, was seen to move: few runs are made."""
TIMES_OWN_MOVEMENT = 10
"""Times an element's own movement: the most that its neighbours' absolute movement lends it. Four
pushes underrate a deviation tenfold once in 5,000 times; a softmax's tail stays exact."""
FEWEST_MOVING = 8
"""Elements of a row or channel that a ReLU lets move: fewer are no sample of their neighbours."""
JUMPING_SHARE = 0.1
"""Share of the elements: those that move most are left out of what their neighbours may move."""
SMALLEST_PLATEAU, PLATEAU_RIM = 4, 32
"""Elements: of this many at a clamp's bound, one may leave as far as this many beside it move."""
HOPELESS_EXCESS = 30
"""Times the allowance: further runs will not explain an error that is this far beyond it."""
GROSS_EXCESS = 100
"""Times the share: in the search for the sizes that work, such an error counts unmeasured."""
RUNS_BEFORE_HOPELESS = 3
"""Runs: the float64 one and a pair, since one push alone may leave a choice as it was."""
SAME_ERROR_AGAIN = 0.01
"""Share of the wrong elements: the order of a sum on threads changes their number by less."""
OVERFLOW_TIMES_SHARE = 4
"""Times the output's share: how near a finite run must be to excuse PyTorch's own overflow."""
LARGE_ERROR = 0.1
"""Share of |element| + the rms of its row or channel: an error that a user would notice."""
FAINTEST_SLICE = 1e-3
"""Share of the output's rms: a row or channel counts as no fainter. Scores beside boxes are not."""
SAME_AS_A_RUN = 0.02
"""Share of the same: a large error is proven harmless by a run of PyTorch that comes this near."""
MOST_UNPROVEN_SHARE = 0.01
"""Share of the elements: so few large errors are flips at a threshold, which no two runs share."""
MOST_UNSTABLE_SHARE = 0.5
"""Share of the elements: with more large errors or flipped integers, a match would say nothing."""

# --- An output that is meant to differ --------------------------------------------------------

HALF_DB = (20, 30)
"""Decibels, for an error and a warning: right 16-bit files have 40 or more."""
QUANTIZED_DB = (14, 20)
"""Decibels, for an error and a warning: 14 is a fifth of the signal. Shipped int8 files have 17."""
REPEATED_TEXT_DB = 6
"""Decibels off the error limit where tokens were repeated: that alone costs int8 MiniLM up to 5."""
COLLAPSED_DB = 3
"""Decibels: on made-up values, for which no file is calibrated, this much noise is a fault."""
COLLAPSE_BY_DB = 20
"""Decibels below the example's: the same, where that comes first."""
ROUGHLY_EQUAL_DB = 60
"""Decibels: two float32 outputs this near are the same output, and more says nothing."""
CLEARLY_NEARER_DB = 10
"""Decibels: another order of inputs must gain this, or the least wrong one would be blamed."""
LOST_CHANNEL_DB, NEARLY_LOST_CHANNEL_DB = 6.0, 10.0
"""Decibels, for an error and a warning: one ratio over a tensor hides a lost channel."""
CHANNEL_GAP_DB = 20
"""Decibels below its output: then a channel is lost, and not merely weak."""
CHANNEL_ELEMENTS = 16
"""Elements: with fewer, a channel's ratio is chance."""
CHANNEL_PEAK = 0.05
"""Share of the largest value, or of 1: nobody misses the score of a class that never occurs."""
LEAST_LABELS = 16
"""Labels that an output counts as at least: one in a handful may flip by the least rounding."""
MOST_RANKED_ROWS = 4096
"""Rows of a ranking that are paired with their nearest: the cost grows with their square."""
ADDITIVE_MASK = -1e4
"""Value: the mildest that models add to hide a position. All below it mean the same."""
ROUNDED_MASK = 0.9 * ADDITIVE_MASK
"""Value: half precision may have rounded such a mask towards zero."""

# --- Agreement on the user's own inputs -------------------------------------------------------

AGREEMENT = (0.95, 0.99)
"""Shares of the answers, for an error and a warning: most would ship one change in a hundred."""
KL = (0.15, 0.05)
"""Nats per token, for an error and a warning: good 4-bit models have 0.03 to 0.07, 2-bit 0.3."""
LARGEST_KL = 100.0
"""Nats: one token that a file rules out entirely must not make the mean infinite."""
ENOUGH_INPUTS = 30
"""Inputs: with fewer, a single changed answer is nearly an error, so decibels have to decide."""
EMBEDDING_STEP = 32
"""Elements: the width of an embedding is a multiple of this, and a number of classes rarely is."""
SEARCH_DEVIATIONS = 1.5
"""Standard errors by which a file must clear its budget in a search, to clear it on others."""
MOST_SAVINGS_LOST = 0.5
"""Share of the bytes that a narrow file saved: a cure that gives up more has missed the point."""
SATURATION_DB = 3
"""Decibels that the same weights must gain as uint8: then half of the noise is from saturation."""
EXPLAINED_DB = 15
"""Decibels that a file must gain with all its layers wide, for their rounding to be its noise."""
BOX_SCORE, BOX_OVERLAP = 0.25, 0.5
"""The usual least score of a detection that is shown, and the usual IoU of two that are one."""
MOST_BOXES = 300
"""Boxes of one image: as many as detectors keep."""
METRIC_SLACK = 1e-4
"""Absolute: a cosine in float32 may come out a little over 1."""
DOUBT = 0.05
"""Chance that the true agreement is below the bound that is given: the usual one."""
UNIT_NORM_SLACK, UNIT_SUM_SLACK = 1e-3, 1e-2
"""Absolute, off 1: a norm this near marks an embedding, and a sum probabilities, in 16 bits too."""
IMAGE_CORRELATION = 0.5
"""Correlation with an input: above it, an output is that picture again, and no map of classes."""
SOFTMAX_BOXES = 0.9
"""Share of the boxes with a positive logit: sigmoid scores are negative for nearly all of them."""

# --- The inputs that are tried ----------------------------------------------------------------

REPEATED_CALLS, REPEATING_SECONDS = 64, 1.0
"""Calls and seconds for which a module that goes on changing is watched for another answer."""
LARGER_VALUES = 4
"""Times the example's values: a clip, or a function's tail, may lie beyond all that it reaches."""
COSTLY_INPUT = 50_000
"""Elements: a larger example gets ties, larger values and a row of zeros in one run."""
LARGE_VALUE = 200
"""Value: exp overflows float32 at 89, and sums of logits or raw pixels do get here."""
BRANCH_SECONDS, BRANCH_RUNS = 3.0, 400
"""Seconds and runs of the search for inputs that take a branch the other way."""
BRANCH_CASES = 8
"""Inputs that the search keeps: each takes a way that none before it did."""
FAR_GROWTH = 8
"""Times the last size, for each step away from the example: a fault that starts at a size stays."""
FAR_SIZE = 4100
"""Size: where those steps end. Beyond it, only the numbers that the model holds are tried."""
FAR_BUDGET = (1.0, 64e6)
"""Seconds of the reference for all those steps, and bytes of one's inputs and outputs."""
MIXED_ELEMENTS = 1 << 20
"""Elements of such an input that are mixtures of the example's rows: the rest are copies."""
AIMED_BUDGET = (10.0, 512e6)
"""The same, for one run at a declared bound, or at a number that the model holds."""
COST_EXPONENT = 1.5
"""Power of a size's growth that time is expected to grow by: between a layer's and attention's."""
AIMED_SIZES = 8
"""Runs for each kind of clue to a size that matters: the nearest to the example come first."""
KNIFE_EDGES = 2
"""Sizes for each other way to compute a resize: the model may reject one."""
MOST_KNIFE_EDGES = 8
"""Such sizes in all: each costs a run of both sides."""
KNIFE_EDGE_REACH = 3
"""Times the example's size, or else up to 256: as far as they are looked for."""
AFFORDABLE_BYTES = 1_000_000_000
"""Bytes of activations: a size that adds more is left out."""
AFFORDABLE_GROWTH = 8
"""Times the example's size: a bound that torch inferred is crossed up to here, whatever it
costs."""
AFFORDABLE_SIZE = 128
"""Size: the same, for a small example."""
SMALLEST_BOUND = 4
"""Value: smaller integers are axes and steps, and the sizes near the example cross them anyway."""
MADE_UP_WEIGHT_BYTES = 600_000_000
"""Bytes of a made-up weight: a runtime may hold a 16-bit one three more times."""
VALUES_PER_EDGE = 192
"""Elements for each class of edge values: small tensors are drawn again until they have had
them."""
NODE_EDGE_DRAWS = 64
"""Draws of one class for a node: each costs a run."""
MODEL_EDGE_DRAWS = 12
"""Draws of one class for a whole model: each costs a call."""
NODES_FOR_MANY_DRAWS = 50
"""Nodes: a larger model gets one draw, since its first layers blur the values."""
MOST_TWINS = 4
"""Pairs of equal inputs that are made different: a cache has dozens."""
MOST_FLAGS = 4
"""Boolean inputs whose opposite is tried: each costs a call."""
MOST_STALE_TABLES = 3
"""Tables whose differing rows are aimed at: one is enough to fail the file."""
MOST_WALKED = 4
"""Real input sets on which each node is checked: the others are for the whole model alone."""

# --- Steps ------------------------------------------------------------------------------------

FEW_STEPS = 6
"""Calls in a further run: three before a window's end, and three after it."""
MOST_SPANS = 4
"""Further runs that cross a window, a chunk or a table: the nearest ones, and the farthest."""
MOST_STEPS, LONG_RUN_SECONDS = 1100, 3.0
"""Calls, and seconds of the reference, for a model that reaches such a size only step by step."""
TOKENS_FOR_FREE = 32
"""Length: up to about this, a call's time goes on reading the weights."""
SHOWN_TOKENS = 8
"""Tokens that each side writes on, from where their texts part."""
STEP_BYTES = 64e6
"""Bytes of the reference's outputs that are fetched at once, so that memory follows the cache."""
GROWING, ERROR_OF_NO_WEIGHT = 1.8, 1e-4
"""Times the second quarter's error, and the least: a sum gives 2.3, and a random walk 1.5."""

# --- An element's scale -----------------------------------------------------------------------

LOW_QUANTILE = 0.1
"""Share of the nonzero sizes: small values may be mixed with large ones in every slice."""
TIMES_LOW_QUANTILE = 10
"""Times that size, as a cap: the lowest tenth of normal values is below an eighth of their rms."""
SMALLEST_MASK = 1e3
"""Absolute value: from here on, elements at one value far above the rest are a mask, not signal."""
MASK_SPREAD = 0.02
"""Share of the largest value: a mask's elements are this near to it, and all others to zero."""
MASK_SHARE_OF_MAX = 0.25
"""Share of the dtype's largest value: anything above is a mask, such as finfo.min."""
SAMPLE_SIZE = 20_000
"""Elements that a quantile is taken from: enough for two digits, and cheap."""

# --- What rounding may do ---------------------------------------------------------------------

DISTURBED_RUNS = 9
"""Runs of the reference, one unrounded and four opposite pairs: each costs a call of the model."""
STALE_MEMORY = 100
"""Absolute value: what uninitialised memory holds in half of the runs. In the others it is 0."""
FREE_EPS = 8
"""Eps of float32 or float64: the error of an op whose method is the runtime's choice."""
TAIL_EPS = 2
"""Eps, absolute: runtimes compute sigmoid, erf and the like with no precision in their tails."""
CHOICE_EPS = 4
"""Eps of its input: an op that chooses may round on its way, as fake quantization does."""
DISTURBED_FILE_RUNS = 4
"""Runs of an ONNX reference: as many as a module has pairs."""

# --- Lining a file up ------------------------------------------------------------------------
# An error is the norm of the difference over the norm of the reference's value.

LINED_UP = 3e-5
"""Relative error: what float32 rounding may leave in a few nodes. Beyond it a stretch is wrong."""
LINED_UP_IN_A_RIGHT_FILE = 1e-3
"""Relative error: the same, where the outputs match, so that no search starts over last digits."""
BETTER_ELSEWHERE_DB = 20
"""Decibels: a file that is this much better another way has its fault in the runtime."""
TIED_ERROR = 1e-6
"""Relative error: of two values of the reference that are this near, the graph decides."""
TIED_IN_NOISE = 1.5
"""Times the least error: the same, in a narrow stretch."""
SAMPLE_SLACK = 30
"""Times the tolerance: a sample may miss the few large elements that make a relative error
small."""
ALIKE_FROM_AFAR = 1e-3
"""Relative error of a sample: a value this alike is a candidate anywhere in the reference."""
NO_WORSE = 1.5
"""Times an earlier value's error: a later one that is this near stands for the same value."""
SUSPICIOUS_SHARE = 0.5
"""Share of a stretch's allowance: a right one takes about a third, so more is looked into."""
TURNS_OF_A_RIGHT_LOOP = 2
"""Turns: the first and a later one give each node a result. A wrong loop gets LOOP_TURNS."""
NEAR_AFTER_A_FAULT = 0.3
"""Relative error: a wrong value this near to one of the reference's may still be meant as it."""
TIMES_BETTER = 2
"""Times the error with the reference's value put in: less of a gain does not show the fault."""
SURELY_WRONG = 1e-3
"""Relative error: no float32 kernel is this far off, whatever other stretches are."""
SHARE_OF_THE_WORST = 0.1
"""Share of the worst stretch's error: a smaller one, below SURELY_WRONG, is not blamed too."""
A_QUARTER_DB = 6
"""Decibels: a layer that causes a quarter of the noise's power is blamed for it."""
CLOSE_STRETCH = 1e-3
"""Relative error: a stretch further off that is not blamed is bypassed, or says how far it is."""
ROUNDING_BEFORE_A_CHOICE = 1e-4
"""Relative error: a choice's inputs must be this near for rounding to have flipped it."""
WRONG_FUSION = 3e-4
"""Relative error: a fused float32 kernel that is further from its nodes is wrong."""
OTHER_WEIGHTS = 1e-4
"""Relative error: folding a norm into float32 weights leaves less, so more means other weights."""
STALE_ROW = {1: 0.7, 2: 1e-2, 4: 1e-4, 8: 1e-4}
"""Relative error: how far storage alone moves a row of an embedding table."""
SAME_OUTPUT = 0.2
"""Relative error: outputs this near are paired first, whatever their order."""
WITHIN_SIGHT = {
    "": LINED_UP,
    "int16": 0.02,
    "float16": 0.02,
    "bfloat16": 0.1,
    "int8": 0.35,
    "float8": 0.35,
    "int4": 0.5,
    "float4": 0.5,
}
"""Relative error, by kind: a value this far off is still recognised. That does not make it
right."""

# --- A stretch of a narrow file ---------------------------------------------------------------
# Its error against the reference is held against how far other rounding moves its own output.

STRETCH_EPS = 2
"""Eps of a 16-bit float, over the whole value: rounding its inputs, weights and result."""
GRID_GAINS = (2, 8)
"""Times a grid's own rounding, in turn: the larger shows what is far less than one step."""
TIMES_REGRIDDED = 3
"""Times the movement: tuned weights are further from the reference's than the nearest step."""
FEW_ELEMENTS = 2
"""Over the root of the number of elements, added to 1: the movement of a few is a rough guess."""
UNDONE_SHARE = 0.6
"""Share of its error that may stay on the file's own inputs, if it undoes an earlier scaling."""
UNDERFLOWING_SIZE = 1e-30
"""Norm of a value: below it, a product of scales leaves the range of float32."""
MOST_MADE_UP_ELEMENTS = 50_000_000
"""Elements of inputs made from declared shapes: two 4K frames. A check holds many copies."""
MOST_OFFSET = 7
"""Times a layer's output, added to it: so that the clamps after it are reached."""
WRONG_ON_OFFSETS = 1e-2
"""Relative error of a clamp on such values: far above what float32 makes of them."""
HARMLESS_DB = 60
"""Decibels at the outputs: a stretch that costs less than float32's allowance is no fault."""

# --- Random values ----------------------------------------------------------------------------
# Both sides get the same noise, and are compared as above. Their own random numbers are drawn only
# to test each op's law, the model's spread, and a model whose noise cannot be shared.

LAW_DRAWS = (32, 256)
"""Draws of one op, fewest and most: the smaller its output, the more it gets."""
LAW_ELEMENTS = 2048
"""Elements kept of each draw: with the fewest draws, a mean that is 4% of a deviation off shows."""
COIN_SLACK = 0.03
"""Deviations: an element that is always this near to one of two values has only those, rounded."""
MOST_DEVIATIONS_OF_ONE = 2.5
"""Standard errors: the most that one element's gap between the sides counts for, beside others."""
DRAWS = 16
"""Runs of each side: the fewest at which a shuffle test can tell a shift of one deviation."""
NARROW_DRAW_STEPS = 8
"""Times NARROW_OUTPUT_EPS: the draws stand in for a measurement of rounding."""
TIMES_RANGES = 1.5
"""Times the sum of both sides' ranges: means this far apart are no chance, whatever the law."""
SHUFFLES = 1000
"""Random splits of all draws into two sides: they show how far apart chance puts the means."""
TIMES_SHUFFLED = 2
"""Times the farthest of those splits: five deviations or more, so chance is one in millions."""
VARYING_RANGE = 4
"""Times the rounding allowance: an element that varies less says nothing about the spread."""
SPREAD_RATIO = 1.2
"""Times the reference's spread, or its inverse: wrong, if each draw of one side is wider as well.
One draw that serves as two, in a sum, gives 1.41."""
LEAST_VARYING_SHARE = 0.9
"""Share of the reference's draws: if fewer stray from its middle, equal draws may be chance."""
LEAST_NOISE_IN_A_NARROW_FILE = 0.3
"""Share of the values' rms: the file's own rounding may swallow fainter noise, or double it."""
MOST_NOISE_FOR_A_PASS = 0.01
"""Share of the values' rms: more noise could hide a fault, so draws that look alike are no pass."""

# --- The same failure -------------------------------------------------------------------------

SAME_ERROR_WORDS = 0.6
"""Share of the shorter error text's words: sizes and names change as a failure is cut down."""
