//! This process's place among the tasks that `srun` or `mpirun` has started. Pure.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

/// Above Lightning's ports, below torchrun's, and among those that a firewall must allow anyway.
const PORTS: Range<u16> = 25_000..29_000;

/// Reads an environment variable.
pub type Variable<'a> = &'a dyn Fn(&str) -> Option<String>;

/// One of several tasks.
#[derive(Debug, PartialEq)]
pub struct Task {
    pub index: u32,
    pub count: u32,
    /// Where task 0 runs, if the variables tell.
    pub first_host: Option<String>,
    /// The same in all tasks, and different in the scheduler's other jobs and steps.
    pub job: String,
}

impl Task {
    /// A batch script has Slurm's variables for the job, but not those for a step.
    pub fn of_slurm(variable: Variable) -> Option<Self> {
        // Under mpirun they describe its daemons. With --pty, only the first task runs the shell.
        if variable("OMPI_COMM_WORLD_SIZE").or(variable("SLURM_PTY_PORT")).is_some() {
            return None;
        }
        let (index, count) = place(variable, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
        let job = format!("{}.{}", variable("SLURM_JOB_ID")?, variable("SLURM_STEP_ID")?);
        let first_host = variable("SLURM_STEP_NODELIST").map(|list| first_of(&list));
        Some(Self { index, count, first_host, job })
    }

    pub fn of_open_mpi(variable: Variable) -> Option<Self> {
        let (index, count) = place(variable, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
        let first_host = if variable("OMPI_COMM_WORLD_LOCAL_SIZE") == Some(count.to_string()) {
            Some("localhost".into())
        } else {
            // Open MPI does not say where rank 0 runs.
            variable("MASTER_ADDR").or(variable("SLURM_JOB_NODELIST").map(|list| first_of(&list)))
        };
        Some(Self { index, count, first_host, job: variable("PMIX_NAMESPACE").unwrap_or_default() })
    }

    /// The port on which task 0 coordinates. All tasks run the same binary, and so agree on it.
    pub fn port(&self) -> u16 {
        let mut hasher = DefaultHasher::new();
        self.job.hash(&mut hasher);
        PORTS.start + (hasher.finish() % PORTS.len() as u64) as u16
    }
}

fn place(variable: Variable, index: &str, count: &str) -> Option<(u32, u32)> {
    let (index, count) = (variable(index)?.parse().ok()?, variable(count)?.parse().ok()?);
    (count > 1 && index < count).then_some((index, count))
}

/// The first name of one of Slurm's host lists, such as `rack[1-2]-gpu[03,07-09],login`.
fn first_of(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    while let Some((before, after)) =
        rest.split_once('[').filter(|(before, _)| !before.contains(','))
    {
        let (numbers, after) = after.split_once(']').unwrap_or((after, ""));
        name.extend([before, numbers.split([',', '-']).next().unwrap_or_default()]);
        rest = after;
    }
    name + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCH: &str = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_NODELIST=n[1-3]";
    const STEP: &str = "SLURM_JOB_ID=7 SLURM_PROCID=3 SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=4 \
                        SLURM_STEP_NODELIST=n[2-3] SLURM_JOB_NODELIST=n[1-3]";
    const MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=9";

    fn task(variables: &[&str]) -> Option<String> {
        let variable = |name: &str| {
            let mut all = variables.iter().flat_map(|it| it.split(' '));
            all.find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        let task = Task::of_slurm(&variable).or(Task::of_open_mpi(&variable))?;
        Some(format!("{} of {} at {:?} in {}", task.index, task.count, task.first_host, task.job))
    }

    #[test]
    fn only_one_of_several_tasks_has_a_place() {
        for (variables, want) in [
            (&[BATCH][..], None),
            (&[STEP], Some(r#"3 of 4 at Some("n2") in 7.1"#)),
            (&[STEP, "SLURM_PTY_PORT=1"], None),
            (&["SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", STEP], None),
            (&[MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=2"], Some(r#"1 of 2 at Some("localhost") in 9"#)),
            (&[MPI, STEP], Some(r#"1 of 2 at Some("n1") in 9"#)),
            (&[MPI, "MASTER_ADDR=a", STEP], Some(r#"1 of 2 at Some("a") in 9"#)),
            (&[MPI], Some("1 of 2 at None in 9")),
        ] {
            assert_eq!(task(variables).as_deref(), want, "{variables:?}");
        }
    }

    #[test]
    fn the_first_host_of_a_list_is_found() {
        for (list, want) in [
            ("gpu-7", "gpu-7"),
            ("a,b[1-2]", "a"),
            ("node-[009-012,020]", "node-009"),
            ("rack[1-2]-gpu[03,07-09].site,login[1-2]", "rack1-gpu03.site"),
        ] {
            assert_eq!(first_of(list), want);
        }
    }
}
