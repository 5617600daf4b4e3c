/* Minimax polynomials P, lowest power first. Written by tools/fit_polynomials.py. */
#pragma once

enum { GK_MOST_TERMS = 9 };

/* exp(x) = 1 + x P(x), for x from -0.347 to 0.347 */
static const float gk_exp_terms[] = {
    0.9999997f, 0.49999148f, 0.1666765f, 0.041898157f, 0.008289484f,
};

/* expm1(x) = x + x^2 P(x), for x from -0.347 to 0.347 */
static const float gk_expm1_terms[] = {
    0.49999997f, 0.16666546f, 0.041667435f, 0.008366259f, 0.0013870646f,
};

/* log1p(x) = x + x^2 P(x), for x from -0.293 to 0.414 */
static const float gk_log_terms[] = {
    -0.4999999f, 0.33333948f, -0.25001785f, 0.19962157f, -0.16570032f, 0.14916766f, -0.14309852f,
    0.08740501f,
};

/* log1p(x) = x (1 + x P(x)), for x from 0 to 1 */
static const float gk_softplus_terms[] = {
    -0.49999648f, 0.3332133f, -0.24857217f, 0.19153848f, -0.13754188f, 0.07920883f, -0.0300683f,
    0.0053654225f,
};

/* erf(sqrt x) = sqrt x (1 + P(x)), for x from 0 to 1 */
static const float gk_erf_near_terms[] = {
    0.12837917f, -0.37612626f, 0.11283579f, -0.026853347f, 0.005187162f, -0.0007997853f,
    7.806903e-05f,
};

/* erf(1 + x) = 1 - exp(P(x)), for x from 0 to 3 */
static const float gk_erf_far_terms[] = {
    -1.8496056f, -2.6389627f, -0.8431724f, -0.041262165f, 0.00945244f, -0.0014806791f, 8.99248e-05f,
};

/* gelu(-x) = -x P(x)^4, for x from 0 to 5.6 */
static const float gk_gelu_terms[] = {
    0.8408965f, -0.16773511f, -0.05019446f, 0.0046469364f, 0.0037947355f, -3.268295e-05f,
    -0.00030882083f, 5.8735088e-05f, -3.4268646e-06f,
};
static const float gk_gelu_root = 5.618658f;

/* gelu_tanh(-x) = -x P(x)^8, for x from 0 to 5.6 */
static const float gk_gelu_tanh_terms[] = {
    0.9170041f, -0.091459125f, -0.03193011f, -0.0005439352f, 0.0013943291f, 0.00024382334f,
    -0.00022852504f, 5.1038754e-05f, -3.934618e-06f,
};
static const float gk_gelu_tanh_root = 5.540905f;

/* sin(sqrt x) = sqrt x (1 + x P(x)), for x from 0 to 0.774 */
static const float gk_sin_terms[] = {
    -0.16666643f, 0.008331505f, -0.00019433978f,
};

/* cos(sqrt x) = 1 + x P(x), for x from 0 to 0.774 */
static const float gk_cos_terms[] = {
    -0.5f, 0.041666623f, -0.001388634f, 2.4333125e-05f,
};

/* log2((1 + sqrt x) / (1 - sqrt x)) = sqrt x P(x), for x from 0 to 0.0295 */
static const double gk_log2_terms[] = {
    2.8853900817902733, 0.961796673104535, 0.577083630987373, 0.41166990738892817,
    0.34078311848072074,
};

/* 2^x = 1 + x P(x), for x from -0.5 to 0.5 */
static const double gk_exp2_terms[] = {
    0.6931472028551282, 0.24022647913639594, 0.055503324710463334, 0.009618437356399123,
    0.001339887443685485, 0.00015353362255436128,
};
