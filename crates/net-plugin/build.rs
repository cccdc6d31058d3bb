fn main() {
    // NCCL closes a plugin after its last communicator, but thread-local destructors may run later.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
