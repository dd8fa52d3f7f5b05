//! Gives the shared library its soname.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The API only grows, so this number stays. `install` names the file after it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libchipfork.so.0");
    // The runtime's threads run its code, so `dlclose` must leave it mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
