//! Exporting a window, and importing it into another runtime.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use chipfork::{Chip, Code, Grant, Pod, Result, Window, WindowHandle};
use chipfork_tests::{PATIENCE, Rig, assert_says, deadline, failure};

use crate::support::{forgiving, replace};

/// Counts from 0, in memory that came in three separate steps.
fn counting_window(chip: &Chip) -> (Window<u32>, Vec<u32>) {
    let mut window = chip.reserve_window(1 << 20, &[]).unwrap();
    [1, 2000, 5003].into_iter().for_each(|len| window.grow(len).unwrap());
    let contents: Vec<u32> = (0..5003).collect();
    window.upload(&contents).unwrap();
    (window, contents)
}

fn export<T: Pod>(window: &Window<T>) -> WindowHandle {
    // SAFETY: these tests let one runtime finish with a window before another uses it.
    unsafe { window.export() }.unwrap()
}

fn import<T: Pod>(chip: &Chip, handle: &WindowHandle) -> Result<Window<T>> {
    // SAFETY: as in `export`, which every handle comes from.
    unsafe { chip.import_window(handle, &[]) }
}

fn double(elements: &mut [u32]) {
    elements.iter_mut().for_each(|element| *element *= 2);
}

#[test]
fn two_runtimes_see_each_others_writes() {
    let (exporter, importer) = (Rig::new(0, 1), Rig::new(0, 2));
    let (mut window, mut expected) = counting_window(&exporter.chips()[0]);
    let mut imported = import::<u32>(&importer.chips()[1], &export(&window)).unwrap();
    assert!(imported.to_vec().unwrap() == expected);

    // In its new runtime it has an owner and grants like any window.
    let (peer, kernel) = (&importer.chips()[0], importer.kernel(double).unwrap());
    failure(peer.submit(&kernel, (&imported,)), Code::UnsupportedEndpointRelation);
    imported.set_grant(0, Some(Grant::ReadWrite)).unwrap();
    peer.submit(&kernel, (&imported,)).unwrap().wait().unwrap();
    double(&mut expected);
    assert!(window.to_vec().unwrap() == expected);

    window.grow(9000).unwrap();
    exporter.chips()[0].fill(&window, 3).unwrap().wait().unwrap();
    assert!(imported.to_vec().unwrap() == [3; 5003]);
    failure(imported.grow(5004), Code::OutOfBounds);
    let memory = importer.chips()[1].memory().unwrap();
    assert_eq!(memory.free, memory.total);
}

#[test]
fn the_memory_outlives_its_exporter_its_handle_and_the_importers_worker() {
    let (exporter, importer) = (Rig::new(0, 1), Rig::start(forgiving(1)));
    let (window, expected) = counting_window(&exporter.chips()[0]);
    let handle = export(&window);
    drop(window);
    exporter.close().unwrap();

    let chip = &importer.chips()[0];
    let imported = import::<u32>(chip, &handle).unwrap();
    drop(handle);
    replace(chip);
    assert!(imported.to_vec().unwrap() == expected);
    let passed_on = import::<u32>(chip, &export(&imported)).unwrap();
    assert!(passed_on.to_vec().unwrap() == expected);
}

#[test]
fn an_import_keeps_the_element_type_and_the_length() {
    let rig = Rig::new(0, 1);
    let chip = &rig.chips()[0];
    let handle = export(&counting_window(chip).0);
    assert_says(&failure(import::<f32>(chip, &handle), Code::TypeMismatch), &["u32", "f32"]);
    assert_eq!(import::<u8>(chip, &handle).unwrap().len(), 4 * 5003);

    let odd = export(&chip.vmm_window::<u8>(7, &[]).unwrap());
    assert_says(&failure(import::<u32>(chip, &odd), Code::TypeMismatch), &["7 bytes"]);
    let empty = export(&chip.vmm_window::<u32>(0, &[]).unwrap());
    assert_eq!(import::<u32>(chip, &empty).unwrap().to_vec().unwrap(), [0u32; 0]);
}

/// Runs twice: here, and as the importer in a process whose standard input is the socket.
#[test]
fn a_runtime_in_another_process_imports_a_window_from_a_socket() {
    const IMPORTER: &str = "CHIPFORK_TEST_IMPORTER";
    let rig = Rig::new(0, 1);
    let chip = &rig.chips()[0];
    if std::env::var_os(IMPORTER).is_some() {
        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        let window = import::<u32>(chip, &WindowHandle::receive(&socket).unwrap()).unwrap();
        chip.submit(&rig.kernel(double).unwrap(), (&window,)).unwrap().wait().unwrap();
        return export(&counting_window(chip).0).send(&socket).unwrap();
    }
    let (window, counting) = counting_window(chip);
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(PATIENCE)).unwrap();
    export(&window).send(&ours).unwrap();
    let importer = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "sharing::a_runtime_in_another_process_imports_a_window_from_a_socket"])
        .env(IMPORTER, "1")
        .stdin(OwnedFd::from(theirs))
        .output()
        .unwrap();
    assert!(importer.status.success(), "{}", String::from_utf8_lossy(&importer.stdout));

    assert!(window.to_vec().unwrap().into_iter().eq(counting.iter().map(|count| 2 * count)));
    let returned = import::<u32>(chip, &WindowHandle::receive(&ours).unwrap()).unwrap();
    assert!(returned.to_vec().unwrap() == counting);
}

/// What `receive` makes of these bytes, and then the end of the stream.
fn receive(bytes: &[u8]) -> Result<WindowHandle> {
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    sender.write_all(bytes).unwrap();
    sender.shutdown(std::net::Shutdown::Write).unwrap();
    WindowHandle::receive(&receiver)
}

/// A real handle's bytes, as a relay that knows nothing of descriptors would pass them on.
fn bytes_of_a_handle() -> Vec<u8> {
    let rig = Rig::new(0, 1);
    let (sender, mut receiver) = UnixStream::pair().unwrap();
    export(&rig.chips()[0].vmm_window::<u32>(5, &[]).unwrap()).send(&sender).unwrap();
    sender.shutdown(std::net::Shutdown::Write).unwrap();
    let mut bytes = Vec::new();
    receiver.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn garbage_is_not_a_handle() {
    let _deadline = deadline::start();
    let real = bytes_of_a_handle();
    let with_word = |index: usize, word: u64| {
        [&real[..8 * index], &word.to_le_bytes(), &real[8 * index + 8..]].concat()
    };
    // No magic; an impossible element; endless chunks; bytes without any chunk.
    let forgeries =
        [with_word(0, 0), with_word(3, 1 << 16), with_word(5, u64::MAX), with_word(5, 0)];
    for garbage in forgeries.into_iter().chain([b"GET / HTTP/1.1\r\n\r\n".to_vec()]) {
        assert_says(&failure(receive(&garbage), Code::InvalidArgument), &["not a window handle"]);
    }
}

#[test]
fn a_handle_from_another_backend_is_refused() {
    let rig = Rig::new(0, 1);
    // The header of an empty window, with another name where the backend's stands.
    let real = bytes_of_a_handle();
    let handle = receive(&[&real[..8], b"npu", &real[11..32], &[0; 16]].concat()).unwrap();
    assert_says(&failure(import::<u32>(&rig.chips()[0], &handle), Code::NotSupported), &["`cpu`"]);
}

#[test]
fn a_handle_that_lost_its_descriptors_on_the_way_is_not_a_handle() {
    let _deadline = deadline::start();
    failure(receive(&bytes_of_a_handle()), Code::InvalidArgument);
}

#[test]
fn a_socket_that_closes_or_stays_silent_is_an_io_error() {
    let rig = Rig::new(0, 1);
    let real = bytes_of_a_handle();
    for len in 0..real.len() {
        assert_says(&failure(receive(&real[..len]), Code::Io), &["receive a window"]);
    }
    let (socket, silent) = UnixStream::pair().unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
    failure(WindowHandle::receive(&socket), Code::Io);

    silent.shutdown(std::net::Shutdown::Both).unwrap();
    let error = failure(export(&counting_window(&rig.chips()[0]).0).send(&socket), Code::Io);
    assert_eq!(error.facts().errno, Some(libc::EPIPE));
}
