use chipfork::{Buffer, Result, Runtime, State, Stream};

#[derive(serde::Serialize, serde::Deserialize)]
struct Report;

impl chipfork::Value for Report {}

struct Model;

fn vector(_: u32, _: &Vec<f32>) {}
fn handle(_: &Buffer<f32>) {}
fn state_handle(_: &mut State<Model>) {}
fn value(_: &Report) {}

fn submit(rt: &Runtime, chip: &Stream, x: Buffer<f32>, model: State<Model>) -> Result<()> {
    chip.submit(&rt.kernel(vector)?, (1, &x))?;
    chip.submit(&rt.kernel(handle)?, (&x,))?;
    chip.submit(&rt.kernel(state_handle)?, (&model,))?;
    chip.submit(&rt.kernel(value)?, (&Report,))?;
    Ok(())
}

fn main() {}
