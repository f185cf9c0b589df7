//! Settings from the environment. Our own name for a setting wins over PyTorch's, and a variable
//! that is empty counts as unset.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use rankwarden_protocol::{env, parse_duration, parse_faults};

use crate::{Config, Error, FileWriter, OnFailure};

type Parsed<T> = Result<T, String>;

pub fn read(get: &dyn Fn(&str) -> Option<OsString>) -> Result<Config, Error> {
    let vars = Variables(get);
    let mut config = Config::new(
        vars.required("RANK")?,
        vars.required("WORLD_SIZE")?,
        vars.required::<String>("MASTER_ADDR")?,
        vars.required("MASTER_PORT")?,
    );
    vars.set(&mut config.agent_store, &["TORCHELASTIC_USE_AGENT_STORE"], switch)?;
    let attempt = |text: &str| Ok(plain::<u32>(text)?.saturating_add(1));
    vars.set(&mut config.attempt, &[env::RESTART_COUNT], attempt)?;
    config.job_key = vars.path(&[env::JOB_KEY]).map(|key| key.display().to_string());
    config.page_dir = vars.path(&[env::RANK_DIR]);
    if let Some(dir) = &config.page_dir {
        (config.timeout, config.heartbeat_timeout) = (None, None);
        config.dump_writer = Arc::new(FileWriter::in_folder(dir));
    }
    read_watchdog(&vars, &mut config)?;
    read_recorder(&vars, &mut config)?;
    let nan_check = ["RANKWARDEN_NAN_CHECK", "TORCH_NCCL_NAN_CHECK"];
    vars.set(&mut config.nan_check, &nan_check, switch)?;
    let nonblocking = ["RANKWARDEN_NONBLOCKING", "TORCH_NCCL_USE_COMM_NONBLOCKING"];
    vars.set(&mut config.nonblocking, &nonblocking, switch)?;
    config.nccl_library = vars.path(&["RANKWARDEN_NCCL_LIBRARY"]);
    vars.set(&mut config.faults, &[env::FAULT], parse_faults)?;
    Ok(config)
}

fn read_watchdog(vars: &Variables, config: &mut Config) -> Result<(), Error> {
    vars.set(&mut config.rendezvous_timeout, &["RANKWARDEN_RENDEZVOUS_TIMEOUT"], parse_duration)?;
    vars.set(&mut config.timeout, &["RANKWARDEN_TIMEOUT"], limit)?;
    vars.set(&mut config.on_failure, &["TORCH_NCCL_ASYNC_ERROR_HANDLING"], |text| match text {
        "0" => Ok(OnFailure::Return),
        "2" => Ok(OnFailure::Abort),
        "1" | "3" => Ok(OnFailure::Exit),
        _ => Err("write 0, 1, 2 or 3".into()),
    })?;
    vars.set(&mut config.on_failure, &["RANKWARDEN_ON_FAILURE"], |text| {
        match text.to_lowercase().as_str() {
            "return" => Ok(OnFailure::Return),
            "abort" => Ok(OnFailure::Abort),
            "exit" => Ok(OnFailure::Exit),
            _ => Err("write return, abort or exit".into()),
        }
    })?;
    let blocking_wait = ["RANKWARDEN_BLOCKING_WAIT", "TORCH_NCCL_BLOCKING_WAIT"];
    vars.set(&mut config.blocking_wait, &blocking_wait, switch)?;
    let desync_report = ["RANKWARDEN_DESYNC_REPORT", "TORCH_NCCL_DESYNC_DEBUG"];
    vars.set(&mut config.desync_report, &desync_report, switch)?;

    let heartbeat = &mut config.heartbeat_timeout;
    let seconds = |text: &str| Ok(Some(Duration::from_secs(plain(text)?)));
    vars.set(heartbeat, &["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"], seconds)?;
    let so_far = *heartbeat;
    let keep = |text: &str| switch(text).map(|on| so_far.filter(|_| on));
    vars.set(heartbeat, &["TORCH_NCCL_ENABLE_MONITORING"], keep)?;
    vars.set(heartbeat, &["RANKWARDEN_HEARTBEAT_TIMEOUT"], limit)?;
    let stacks = ["RANKWARDEN_NATIVE_STACKS", "TORCH_NCCL_LOG_CPP_STACK_ON_UNCLEAN_SHUTDOWN"];
    vars.set(&mut config.native_stacks, &stacks, switch)
}

fn read_recorder(vars: &Variables, config: &mut Config) -> Result<(), Error> {
    let size = ["RANKWARDEN_RECORDER_SIZE", "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"];
    vars.set(&mut config.recorder_size, &size, plain)?;
    vars.set(&mut config.timing, &["RANKWARDEN_TIMING", "TORCH_NCCL_ENABLE_TIMING"], switch)?;
    let on_failure =
        ["RANKWARDEN_DUMP_ON_FAILURE", "TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"];
    vars.set(&mut config.dump_on_failure, &on_failure, switch)?;
    let millis = |text: &str| Ok(Duration::from_millis(plain(text)?));
    vars.set(&mut config.dump_timeout, &["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"], millis)?;
    vars.set(&mut config.dump_timeout, &["RANKWARDEN_DUMP_TIMEOUT"], parse_duration)?;
    let prefix =
        ["RANKWARDEN_DUMP_PREFIX", "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"];
    if let Some(prefix) = vars.path(&prefix) {
        config.dump_writer = Arc::new(FileWriter::new(prefix));
    }
    config.dump_pipe = vars.path(&["RANKWARDEN_DUMP_PIPE", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"]);
    Ok(())
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    /// Sets `field` from the first of `names` that is set.
    fn set<T>(
        &self,
        field: &mut T,
        names: &[&str],
        parse: impl Fn(&str) -> Parsed<T>,
    ) -> Result<(), Error> {
        let Some((name, value)) = self.first(names) else { return Ok(()) };
        let parsed = parse(value.to_string_lossy().trim());
        *field = parsed
            .map_err(|why| Error::Invalid(format!("{name}={value:?} is not valid: {why}")))?;
        Ok(())
    }

    fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T, Error> {
        let mut value = None;
        self.set(&mut value, &[name], |text| plain(text).map(Some))?;
        let hint = "start the program with `rankwarden run` or torchrun";
        value.ok_or_else(|| Error::Invalid(format!("{name} is not set; {hint}")))
    }

    fn path(&self, names: &[&str]) -> Option<PathBuf> {
        self.first(names).map(|(_, value)| value.into())
    }

    fn first<'n>(&self, names: &[&'n str]) -> Option<(&'n str, OsString)> {
        names.iter().find_map(|name| Some((*name, self.0(name).filter(|v| !v.is_empty())?)))
    }
}

fn plain<T: FromStr<Err: Display>>(text: &str) -> Parsed<T> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

fn switch(text: &str) -> Parsed<bool> {
    match text.to_lowercase().as_str() {
        "1" | "y" | "yes" | "t" | "true" | "on" => Ok(true),
        "0" | "n" | "no" | "f" | "false" | "off" => Ok(false),
        _ => Err("write 1 or 0".into()),
    }
}

fn limit(text: &str) -> Parsed<Option<Duration>> {
    if text.eq_ignore_ascii_case("off") { Ok(None) } else { parse_duration(text).map(Some) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(more: &str) -> Result<Config, Error> {
        let all = format!("{more} RANK=1 WORLD_SIZE=4 MASTER_ADDR=node MASTER_PORT=29500");
        let pairs: Vec<_> = all.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        read(&|name| pairs.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn pytorchs_names_work_and_ours_win() {
        for (theirs, shown, ours, then) in [
            ("ASYNC_ERROR_HANDLING=1", "on_failure=exit", "ON_FAILURE=Return", "=return"),
            ("BLOCKING_WAIT=1", "blocking_wait=true", "BLOCKING_WAIT=off", "=false"),
            ("DESYNC_DEBUG=0", "desync_report=false", "DESYNC_REPORT=yes", "=true"),
            ("HEARTBEAT_TIMEOUT_SEC=9", "heartbeat_timeout=9s", "HEARTBEAT_TIMEOUT=off", "=off"),
            ("ENABLE_MONITORING=0", "heartbeat_timeout=off", "HEARTBEAT_TIMEOUT=1m", "=60s"),
            ("LOG_CPP_STACK_ON_UNCLEAN_SHUTDOWN=1", "native_stacks=true", "NATIVE_STACKS=0", "=f"),
            ("TRACE_BUFFER_SIZE=0", "recorder_size=0", "RECORDER_SIZE=5", "=5"),
            ("ENABLE_TIMING=True", "timing=true", "TIMING=0", "=false"),
            ("DUMP_ON_TIMEOUT=0", "dump_on_failure=false", "DUMP_ON_FAILURE=1", "=true"),
            ("WAIT_TIMEOUT_DUMP_MILSEC=500", "dump_timeout=500ms", "DUMP_TIMEOUT=2s", "=2s"),
            ("DEBUG_INFO_TEMP_FILE=/a_", "dump_writer=\"/a_1\"", "DUMP_PREFIX=/b", "=\"/b1\""),
            ("DEBUG_INFO_PIPE_FILE=/a", "dump_pipe=\"/a\"", "DUMP_PIPE=/b", "=\"/b\""),
            ("NAN_CHECK=1", "nan_check=true", "NAN_CHECK=0", "=false"),
            ("USE_COMM_NONBLOCKING=1", "nonblocking=true", "NONBLOCKING=0", "=false"),
        ] {
            assert!(!with("").unwrap().to_string().contains(shown), "{shown} is the default");
            let line = with(&format!("TORCH_NCCL_{theirs}")).unwrap().to_string();
            assert!(line.contains(shown), "{theirs}: {line}");
            let line = with(&format!("TORCH_NCCL_{theirs} RANKWARDEN_{ours}")).unwrap().to_string();
            let (name, _) = shown.split_once('=').unwrap();
            assert!(line.contains(&format!(" {name}{then}")), "{ours}: {line}");
        }
    }

    #[test]
    fn under_a_launcher_the_deadlines_are_the_coordinators() {
        let config = with("RANKWARDEN_RANK_DIR=/r RANKWARDEN_TIMEOUT=").unwrap();
        assert_eq!((config.timeout, config.heartbeat_timeout), (None, None));
        assert_eq!(config.dump_writer.destination(1), "/r/comm_lib_trace_rank_1");
        let config = with("RANKWARDEN_RANK_DIR=/r RANKWARDEN_TIMEOUT=90s").unwrap();
        assert_eq!(config.timeout, Some(Duration::from_secs(90)));
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        for (setting, message) in [
            ("RANK=one", "RANK=\"one\" is not valid"),
            ("MASTER_ADDR=", "MASTER_ADDR is not set"),
            ("RANKWARDEN_TIMEOUT=90", "like 500ms"),
            ("TORCH_NCCL_NAN_CHECK=maybe", "TORCH_NCCL_NAN_CHECK=\"maybe\" is not valid"),
            ("RANKWARDEN_FAULT=melt", "the kinds are"),
            ("RANK=4", "not in a job of 4"),
            ("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=0", "heartbeat_timeout must be more than zero"),
            ("TORCH_FR_BUFFER_SIZE=99999999", "can keep at most 1048576"),
        ] {
            let error = with(setting).and_then(|config| config.check()).unwrap_err().to_string();
            assert!(error.contains(message), "{setting}: {error}");
        }
    }
}
