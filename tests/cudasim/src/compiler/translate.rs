//! Rewrites the few pieces of CUDA syntax that no macro can turn into C++. Lines keep their numbers.

use regex_lite::{Captures, Regex};

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).unwrap()
}

pub(super) fn translate(text: &str) -> String {
    let text = regex(r#"(?s)\basm\s*(?:volatile\s*)?\(\s*"([^"]*);"(.*?)\);"#)
        .replace_all(text, instruction);
    // By value, every thread would copy the parameter to its stack.
    let text = regex(r"__grid_constant__ (\w+)").replace_all(&text, "$1&");
    let text = regex(r"extern __shared__ (\w+) (\w+)\[\];")
        .replace_all(&text, "$1* const $2 = ($1*)sim_dynamic_shared();");
    // Each kernel is declared and exported where it stands, since that may be in a macro.
    let kernel =
        regex(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\))?[\s\\]*(\w+)(\([^)]*\))");
    let export = |found: &Captures| {
        let (name, parameters) = (&found[1], found[2].replace('\n', " "));
        format!(
            r#"__global__ void {name}{parameters}; SIM_KERNEL({name}) extern "C" {}"#,
            &found[0]
        )
    };
    kernel.replace_all(&text, export).into_owned()
}

/// Turns `asm("mov.u32 %0, %%tid.x;" : "=r"(index));` into `ptx::mov_u32(index, ptx::tid_x());`.
fn instruction(statement: &Captures) -> String {
    let identifier = |name: &str| format!("ptx::{}", name.replace("::", "_").replace('.', "_"));
    let bindings = regex(r#""[=+]?\w"\s*\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)"#);
    let bound: Vec<_> = bindings.captures_iter(&statement[2]).map(|it| it[1].to_string()).collect();
    let mut words =
        statement[1].split([' ', ',', '[', ']', '{', '}']).filter(|word| !word.is_empty());
    let name = identifier(words.next().unwrap_or_default());
    let operand = |word: &str| match (word.strip_prefix("%%"), word.strip_prefix('%')) {
        (Some(register), _) => identifier(register) + "()",
        (_, Some(index)) => bound[index.parse::<usize>().expect("an operand's number")].clone(),
        _ => word.into(),
    };
    let operands = words.map(operand).collect::<Vec<_>>().join(", ");
    format!("{name}({operands});{}", "\n".repeat(statement[0].matches('\n').count()))
}
