//! Initialising MPI, or checking that somebody else's will do.
#![allow(unsafe_code)]

use mpi::{Threading, environment, ffi};

use super::link::{Link, check};
use crate::{Code, Error, Result};

/// Where launchers say how many processes they start: Open MPI's, MPICH's and Slurm's, which may
/// be running either of the others. `SLURM_NTASKS` would not do: a batch script has it too.
const LAUNCH_SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// A link to the whole world, which finalises MPI when it ends.
pub(super) fn initialise() -> Result<Link> {
    // Read first, since MPI sets some of these itself.
    let launch = LAUNCH_SIZES
        .iter()
        .find_map(|name| Some((name, std::env::var(name).ok()?.parse::<usize>().ok()?)));
    let (universe, _) = mpi::initialize_with_threading(Threading::Funneled).ok_or_else(|| {
        Error::invalid(
            "MPI can be initialised only once in a process; while it runs, use \
             `Cluster::join_communicator`",
        )
    })?;
    check_thread()?;
    // SAFETY: MPI is running, and this is its main thread.
    let link = unsafe { Link::duplicate(ffi::RSMPI_COMM_WORLD, Some(universe)) }?;
    match launch {
        Some((name, size @ 2..)) if link.nodes == 1 => {
            link.end("the launch was wrong".into());
            Err(wrong_launcher(name, size))
        }
        _ => Ok(link),
    }
}

fn wrong_launcher(variable: &str, size: usize) -> Error {
    let library = environment::library_version().unwrap_or_default();
    let library = library.split([',', '\n', '\0']).next().unwrap_or_default().replace('\t', " ");
    let fix = "use that MPI's own `mpirun`, or the `srun --mpi` that it was built for";
    let message = format!(
        "the launcher started {size} processes ({variable}), but MPI sees only this one: the \
         program is linked with {library}; {fix}"
    );
    Error::new(Code::StartFailed, message).with(|facts| facts.fix = Some(fix.into()))
}

/// A link to the processes of the communicator with this Fortran `handle`.
///
/// # Safety
/// As for [`Cluster::join_communicator`](super::Cluster::join_communicator).
pub(super) unsafe fn borrow(handle: i32) -> Result<Link> {
    if !environment::is_initialized() || environment::is_finalized() {
        return Err(Error::invalid("MPI is not running; initialise it, or use `Cluster::join`"));
    }
    check_thread()?;
    // SAFETY: MPI is running, this thread may call it, and the communicator is live.
    unsafe {
        let communicator = ffi::RSMPI_Comm_f2c(handle);
        if communicator == ffi::RSMPI_COMM_NULL {
            return Err(Error::invalid("the communicator is MPI_COMM_NULL"));
        }
        let mut is_inter = 0;
        check(ffi::MPI_Comm_test_inter(communicator, &mut is_inter))?;
        if is_inter != 0 {
            return Err(Error::invalid(
                "an intercommunicator cannot be joined; merge it with MPI_Intercomm_merge",
            ));
        }
        Link::duplicate(communicator, None)
    }
}

/// Whether the running MPI allows calls from this thread, in a process that has others.
fn check_thread() -> Result<()> {
    let mut is_main = 0;
    // SAFETY: any thread may ask this.
    check(unsafe { ffi::MPI_Is_thread_main(&mut is_main) })?;
    let problem = match environment::threading_support() {
        Threading::Single => {
            "MPI runs at MPI_THREAD_SINGLE, and a runtime has threads; initialise it with \
             MPI_THREAD_FUNNELED or more"
        }
        Threading::Funneled if is_main == 0 => {
            "MPI runs at MPI_THREAD_FUNNELED; join on the thread that initialised it"
        }
        _ => return Ok(()),
    };
    Err(Error::unsupported("MPI's thread level", problem))
}
