//! NCCL closes the plugin with its last communicator and opens it again with the next. The page
//! must survive that, so the library is never unloaded.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
