//! The program in the README.

use chipfork::{Code, Cpu, Runtime};

fn scale(x: &[f32], y: &mut [f32], a: f32) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y = a * x);
}

fn main() -> chipfork::Result<()> {
    let rt = Runtime::builder().hosts(1).chips(Cpu, 2).start()?;
    let scale = rt.kernel(scale)?;
    let x = rt.fork_shm_from(&[1.0, 2.0, 3.0])?; // shared with every worker
    let y = rt.chip(0)?.device_malloc::<f32>(3)?; // private to chip 0

    rt.chip(0)?.submit(&scale, (&x, &y, 2.0))?;
    println!("{:?}", y.to_vec()?); // waits for the task that writes y

    let refused = rt.chip(1)?.submit(&scale, (&x, &y, 2.0)).unwrap_err();
    assert_eq!(refused.code(), Code::UnsupportedEndpointRelation);

    let crash = rt.kernel(|| -> () { std::process::abort() })?;
    let died = rt.chip(1)?.submit(&crash, ())?.wait().unwrap_err();
    println!("{}", died.code());
    rt.chip(1)?.fill(&x, 0.0)?.wait()?; // runs on the replacement
    rt.close()
}
