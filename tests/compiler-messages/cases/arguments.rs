use chipfork::{Buffer, Result, Runtime, Stream};

fn scale(_: &mut [f32], _: f32) {}
fn length(_: &[f32]) {}
fn rows(_: &[[f32; 3]]) {}
fn optional(_: Option<&[f32]>) {}

fn submit(rt: &Runtime, chip: &Stream, x: Buffer<f32>, words: Buffer<u32>) -> Result<()> {
    let scale = rt.kernel(scale)?;
    chip.submit(&scale, (&x,))?;
    chip.submit(&scale, (&x, 2))?;
    chip.submit(&scale, (2.0f32, &x))?;
    chip.submit(&scale, (&words, 2.0))?;
    chip.submit(&scale, (&vec![1.0f32], 2.0))?;
    chip.submit(&rt.kernel(length)?, &x)?;
    chip.submit(&rt.kernel(rows)?, (&x,))?;
    chip.submit(&rt.kernel(optional)?, (&x,))?;
    Ok(())
}

fn main() {}
