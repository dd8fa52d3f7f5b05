use chipfork::Runtime;

struct Report;

fn not_a_value() -> Report {
    Report
}

fn not_serde() -> chipfork::Result<Report> {
    Ok(Report)
}

fn borrowed() -> &'static str {
    "done"
}

async fn later(x: u32) -> u32 {
    x
}

fn register(rt: &Runtime) {
    let _ = rt.kernel(not_a_value);
    let _ = rt.kernel(not_serde);
    let _ = rt.kernel(borrowed);
    let _ = rt.kernel(later);
}

fn main() {}
