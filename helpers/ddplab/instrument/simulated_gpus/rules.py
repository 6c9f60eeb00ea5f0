"""What CUDA does with PyTorch's functions, by their names without underscores at either end."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARITHMETIC = _names(
    "add radd iadd sub rsub isub mul rmul imul div rdiv idiv truediv rtruediv itruediv"
)
FROM_DATA = _names("tensor as_tensor asarray new_tensor")

# These raise if their tensors are on different devices, unless the odd one is a scalar on the CPU.
# Many others do too, but some take lengths or indices on the CPU, so only these are reported.
ONE_DEVICE = ARITHMETIC | _names("""
    linear bilinear embedding embedding_bag conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d batch_norm layer_norm group_norm instance_norm rms_norm prelu
    scaled_dot_product_attention multi_head_attention_forward lstm_cell gru_cell
    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits cosine_similarity
    matmul rmatmul mm bmm mv dot addmm baddbmm einsum outer
    pow addcmul addcdiv lerp maximum minimum eq ne lt le gt ge equal allclose and or
    cat concat stack where masked_fill gather scatter scatter_add index_select
""")

# The second result of these is on the CPU.
LENGTHS_ON_CPU = _names("pack_padded_sequence pad_packed_sequence")
# These run where their first tensor is, and take indices or lengths from the CPU.
INDICES_ON_CPU = LENGTHS_ON_CPU | _names("getitem lstm gru rnn_tanh rnn_relu ctc_loss")

# A GPU's fresh memory is usually zero, and scripts come to rely on it. The CPU's is not.
UNINITIALISED = _names("empty empty_like empty_strided new_empty")

ATTENTION = _names("scaled_dot_product_attention multi_head_attention_forward")

# These draw from the generator of the device that they run on.
RANDOM = _names("""
    rand randn randint randperm rand_like randn_like randint_like random uniform normal log_normal
    bernoulli binomial multinomial poisson exponential geometric cauchy standard_gamma
    sample_dirichlet gumbel_softmax kaiming_uniform rrelu
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
    scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh rnn_relu
""")

# CUDA's autocast runs these in float32, and the CPU's doesn't.
IN_FLOAT32 = _names("""
    softmax log_softmax softmin softplus layer_norm group_norm normalize norm cosine_similarity
    sum cumsum cumprod logsumexp exp expm1 log log2 log10 log1p pow rpow rsqrt reciprocal
""")
