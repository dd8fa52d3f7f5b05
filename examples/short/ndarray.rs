//! A kernel that uses `ndarray`. Its views borrow the buffers' memory, so nothing is copied.

use chipfork::{Cpu, Out, Runtime};
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, ShapeError, array};

/// `product = left × right`, where `left` has `inner` columns. A buffer has no shape of its own.
fn multiply(
    left: &[f32],
    right: &[f32],
    mut product: Out<f32>,
    inner: usize,
) -> Result<(), ShapeError> {
    let (rows, columns) = (left.len() / inner, right.len() / inner);
    let left = ArrayView2::from_shape((rows, inner), left)?;
    let right = ArrayView2::from_shape((inner, columns), right)?;
    let mut product = ArrayViewMut2::from_shape((rows, columns), &mut product)?;
    general_mat_mul(1.0, &left, &right, 0.0, &mut product);
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rt = Runtime::builder().chips(Cpu, 2).start()?;
    let multiply = rt.kernel(multiply)?;
    let left = rt.fork_shm_from(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let right = rt.fork_shm::<f32>(6)?;
    let product = rt.fork_shm::<f32>(4)?;
    ArrayViewMut2::from_shape((3, 2), &mut right.write()?)?.assign(&array![
        [1.0, 0.0],
        [0.0, 1.0],
        [1.0, 1.0]
    ]);

    // Each chip takes one row. Their slices are disjoint, so they run in parallel.
    for (row, chip) in rt.chips().iter().enumerate() {
        let (from, to) =
            (left.slice(3 * row..3 * (row + 1))?, product.slice(2 * row..2 * (row + 1))?);
        chip.submit(&multiply, (&from, &right, &to, 3))?;
    }

    let elements = product.read()?;
    let product = ArrayView2::from_shape((2, 2), &elements)?;
    assert_eq!(product, array![[4.0, 5.0], [10.0, 11.0]]);
    println!("{product}");
    Ok(rt.close()?)
}
