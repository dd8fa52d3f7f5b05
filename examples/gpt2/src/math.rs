//! Arithmetic on rows, one for each token.
//!
//! A row's result never depends on the rows beside it, to the bit. So a cache that is rebuilt in
//! batches equals one that was made token by token.
#![allow(unsafe_code)]

/// `output += matrix × input`, where `strides` lead to the matrix's next row and next column.
fn add_product(output: &mut [f32], matrix: &[f32], strides: [usize; 2], input: &[f32]) {
    let (rows, columns) = (output.len(), input.len());
    assert!((rows - 1) * strides[0] + (columns - 1) * strides[1] < matrix.len());
    // SAFETY: the matrix's last element is in bounds, and the vectors give the dimensions.
    unsafe {
        gemm::gemm(
            rows,
            1,
            columns,
            output.as_mut_ptr(),
            rows as isize,
            1,
            true,
            matrix.as_ptr(),
            strides[1] as isize,
            strides[0] as isize,
            input.as_ptr(),
            columns as isize,
            1,
            1.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

/// Adds `matrix × input` to each output row. The matrix and the inputs have rows of `width`.
///
/// One product of two matrices would round differently for each number of rows. This way the matrix
/// is read from end to end, as memory is fastest, and is in the CPU's cache for further rows.
pub fn project(outputs: &mut [f32], matrix: &[f32], inputs: &[f32], width: usize) {
    let outputs = outputs.chunks_exact_mut(matrix.len() / width);
    for (output, input) in outputs.zip(inputs.chunks_exact(width)) {
        add_product(output, matrix, [width, 1], input);
    }
}

/// `norm` is the gain, followed by the bias.
pub fn layer_norm(rows: &[f32], norm: &[f32], epsilon: f32) -> Vec<f32> {
    let (gain, bias) = norm.split_at(norm.len() / 2);
    let (mut normed, width) = (Vec::with_capacity(rows.len()), gain.len() as f32);
    for row in rows.chunks_exact(gain.len()) {
        let mean = row.iter().sum::<f32>() / width;
        let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / width;
        let scale = (variance + epsilon).sqrt().recip();
        let terms = row.iter().zip(gain).zip(bias);
        normed.extend(terms.map(|((x, gain), bias)| (x - mean) * scale * gain + bias));
    }
    normed
}

/// GPT-2's tanh approximation, through the cheaper `(1 + tanh u) / 2 = 1 / (1 + exp(-2u))`.
pub fn gelu(x: f32) -> f32 {
    let root_of_2_over_pi = std::f32::consts::FRAC_2_PI.sqrt();
    x / (1.0 + (-2.0 * root_of_2_over_pi * (x + 0.044715 * x * x * x)).exp())
}

/// Adds what one head makes of one query to `output`. It sees as many positions as `scores` has.
pub fn attend(output: &mut [f32], query: &[f32], keys: &[f32], values: &[f32], scores: &mut [f32]) {
    let width = query.len();
    scores.fill(0.0);
    add_product(scores, keys, [width, 1], query);
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    let scale = (width as f32).sqrt().recip();
    scores.iter_mut().for_each(|score| *score = ((*score - highest) * scale).exp());
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
    add_product(output, values, [1, width], scores);
}

pub fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
