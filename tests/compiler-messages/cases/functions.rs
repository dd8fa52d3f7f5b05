use chipfork::Runtime;

fn answer() -> u32 {
    42
}

fn thirteen(_: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8) {}

fn register(rt: &Runtime) {
    let _ = rt.kernel(answer());
    let _ = rt.kernel(thirteen);
}

fn without_types(rt: &Runtime) {
    let _ = rt.kernel(|x| x.len());
}

fn main() {}
