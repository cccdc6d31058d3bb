fn main() {
    const LOGGER: &str = "src/plugin/logger.c";
    println!("cargo::rerun-if-changed={LOGGER}");
    cc::Build::new().file(LOGGER).std("c11").compile("allring_plugin_logger");
}
