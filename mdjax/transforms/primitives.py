"""Names of JAX's primitives, grouped by how the jaxpr interpreters treat them.

The groups hold names, not objects, so that a name that an older JAX lacks is harmless.
"""

from jax.extend.core import primitives as jax_primitives


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _parse_names("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clamp convert_element_type copy cos cosh cospi digamma div eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor
    fma fmuladd ge gt integer_pow is_finite le lgamma log log1p log2 log2p1 logistic lt max min mul name ne neg not
    one_minus_square or pow reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor
""")
REDUCTIONS = _parse_names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor")
WINDOW_REDUCTIONS = _parse_names("reduce_window_max reduce_window_min reduce_window_sum")
CUMULATIVE_REDUCTIONS = _parse_names("cumlogsumexp cummax cummin cumprod cumsum")
EXTREMUM_REDUCTIONS = _parse_names("reduce_max reduce_min reduce_window_max reduce_window_min")

LINEAR = _parse_names("""
    add add_any broadcast_in_dim concatenate convert_element_type copy cumsum dynamic_slice dynamic_update_slice gather
    name neg optimization_barrier pad reduce_sum reduce_window_sum reshape rev scatter scatter-add select_n slice
    split squeeze stack sub tile transpose unstack
""")
"""Linear in their floating-point operands, jointly."""
BILINEAR = _parse_names("conv_general_dilated dot_general mul")

# These names come from the objects, because JAX renames them between releases.
CUSTOM_DERIVATIVE_CALLS = frozenset({jax_primitives.custom_jvp_call_p.name, jax_primitives.custom_vjp_call_p.name})
CALL_JAXPR_PARAMS = {
    jax_primitives.jit_p.name: "jaxpr",
    jax_primitives.remat_p.name: "jaxpr",
    jax_primitives.closed_call_p.name: "call_jaxpr",
    **dict.fromkeys(CUSTOM_DERIVATIVE_CALLS, "call_jaxpr"),
}
"""For each primitive that only calls a jaxpr, the parameter that holds the jaxpr."""
