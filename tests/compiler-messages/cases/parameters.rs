use chipfork::{Buffer, Context, Runtime, State};

#[derive(serde::Serialize, serde::Deserialize)]
struct Config;

fn not_a_value(_: Config) {}
fn strings(_: u32, _: &[String]) {}
fn flags(_: &Context, _: &[f32], _: &[bool]) {}
fn late_context(_: u32, _: &Context) {}
fn handle(_: Buffer<f32>) {}
fn state_handle(_: u32, _: State<u8>) {}
fn slice_of_buffers(_: &[&[f32]]) {}

fn register(rt: &Runtime) {
    let _ = rt.kernel(not_a_value);
    let _ = rt.kernel(strings);
    let _ = rt.kernel(flags);
    let _ = rt.kernel(late_context);
    let _ = rt.kernel(handle);
    let _ = rt.kernel(state_handle);
    let _ = rt.kernel(slice_of_buffers);
}

fn main() {}
