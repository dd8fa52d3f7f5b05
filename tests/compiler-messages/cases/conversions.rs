fn parse(text: &str) -> chipfork::Result<u32> {
    Ok(text.parse::<u32>()?)
}

fn main() {}
