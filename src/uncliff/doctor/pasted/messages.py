"""Finds the known messages that a text reports."""

from __future__ import annotations

import re
from typing import NamedTuple

from uncliff.doctor.pasted.passage import Passage
from uncliff.model.facts import MOST_EVIDENCE, Facts, Topic
from uncliff.system.architectures import TARGET


class KnownMessage(NamedTuple):
    topic: Topic
    words: str  # Each match holds one of these, which is how its line is found in a long log. Letters only.
    pattern: str  # A space matches a line break too. The first group, if any, is the topic's value.
    value: str = ""


_OWN_LIBRARY = (
    r"lib(?:amdhip64|hip_hcc|hsa-runtime64|hsakmt|hc_am|rocblas|hipblas(?:lt)?|MIOpen|rccl|rocfft|hipfft"
    r"|rocrand|hiprand"
    r"|hipsparse|rocsparse|hipsolver|rocsolver|hiprtc|amd_comgr|roctx64|roctracer64)\.so[\d.]{0,12}"
)
_OWN_DLL = r"(?:amdhip64(?:_\d+)?|hipblas|rocblas|hiprtc\d*)\.dll"
_NOT_FOUND = r".{0,60}?(?:was not found|not found|is missing|\(or one of its dependencies\))"
_USER_FILES = (
    r"(?:\.config.{1,2}miopen|\.cache.{1,2}miopen|miopen-lockfiles|\.miopen\b|\.u(?:fdb|kdb|pdb|db)\b)"
)
_DRIVER_PACKAGES = r"(?:amdgpu|rocm|rock|hip|hsa)[\w.-]{0,40}"

_M = KnownMessage
MESSAGES = (
    _M("amdgpu", "rock", r"ROCk module (?:version \S{1,30} )?is loaded", "loaded"),
    _M("amdgpu", "rock", r"ROCk module is NOT (?:loaded|live)", "missing"),
    _M("amdgpu", "modules modprobe", r"amdgpu not found in modules|Module amdgpu not found in", "missing"),
    _M("amdgpu", "initialized", r"Initialized amdgpu \d|Kernel driver in use: amdgpu", "loaded"),
    _M("amdgpu", "unclaimed", r"-display UNCLAIMED (?:\S{1,40} ){1,24}?vendor: Advanced Micro", "missing"),
    _M("amdgpu", "lsmod", r"lsmod ?\| ?grep (?:-\w )?amdgpu (?:\S{0,60}[$#](?: |$)|```)", "missing"),
    _M(
        "nvidia",
        "communicate",
        r"couldn't communicate with the NVIDIA driver|Kernel driver in use: nouveau",
        "missing",
    ),
    _M(
        "module rejected",
        "rejected",
        r"could not insert '(?:amdgpu|nvidia)': (?:Key was rejected|Required key not)",
    ),
    _M(
        "blacklist",
        "blacklist",
        r"\.conf: ?blacklist amdgpu\b|BOOT_IMAGE=.{0,300}?blacklist=[\w,]{0,60}amdgpu",
        "amdgpu",
    ),
    _M("kfd", "kfd", r"(?<!n)Able to open /dev/kfd", "open"),
    _M(
        "kfd", "kfd", r"/dev/kfd['\"]?(?: read-write)?:? (?:failed: )?[Nn]o such file or directory", "missing"
    ),
    _M("kfd", "kfd", r"No such file or directory: '/dev/kfd'", "missing"),
    _M(
        "kfd",
        "kfd",
        r"/dev/kfd['\"]?(?: read-write)?:? (?:failed: )?(?:[Pp]ermission denied|[Oo]peration not permitted)",
        "denied",
    ),
    _M("kfd", "kfd", r"Permission denied: '/dev/kfd'", "denied"),
    _M(
        "kfd",
        "kfd",
        r"/dev/kfd read-write: (?:Cannot allocate memory|Bad address|Invalid argument|Resource temp)",
        "failing",
    ),
    _M("kfd", "kfd", r"\"/dev/kfd\", [\w|]{1,40}\) = -1 EACCES", "denied"),
    _M("kfd", "kfd", r"\"/dev/kfd\", [\w|]{1,40}\) = -1 ENOMEM", "failing"),
    _M("outside group", "member", r"is not member of \"(render|video)\" group"),
    _M("runtime failed", "resources", r"Call returned HSA_STATUS_ERROR_OUT_OF_RESOURCES"),
    _M("runtime failed", "hsa", r"hsa_init failed with"),
    _M("driver failed", "asic", r"kfd not supported on this ASIC"),
    _M("user database", "lock", r"Db lock has failed to lock"),
    _M("render nodes", "dri", r"/dev/dri/renderD\d{3}['\"]?:? [Pp]ermission denied", "denied"),
    _M("render nodes", "dri", r"(?:access|device) ['\"]/dev/dri/?['\"]: [Nn]o such file", "missing"),
    _M("atomics rejected", "atomics", r"(?:skipped device 1002:([0-9a-f]{4}),? )?PCI rejects atomics"),
    _M("driver failed", "fatal", r"amdgpu.{0,40}?Fatal error during GPU init"),
    _M("driver failed", "probe", r"amdgpu: probe of \S{1,14} failed|probe with driver amdgpu failed"),
    _M("driver failed", "kfd", r"kfd.{0,30}?device 1002:\w{4} NOT added due to errors"),
    _M(
        "driver build failed",
        "dkms",
        r"Bad return status for module build on kernel.{0,80}? Consult \S{0,20}dkms/amdgpu",
    ),
    _M("driver build failed", "autoinstall", r"dkms autoinstall on \S{1,60} failed for amdgpu"),
    _M("half installed", "dpkg", rf"dpkg: error processing package ({_DRIVER_PACKAGES})"),
    _M(
        "repository error",
        "radeon",
        r"(?:Err:\d+|Failed to fetch|The repository) '?https?://repo\.radeon\.com",
    ),
    _M("repository error", "conflicting", r"Conflicting values set for option .{0,60}?repo\.radeon\.com"),
    _M(
        "repository error",
        "locate unmet",
        rf"Unable to locate package rocm|unmet dependencies[:.] {_DRIVER_PACKAGES} :",
    ),
    _M("driver too old", "old", r"The (NVIDIA) driver on your system is too old"),
    _M("driver too old", "insufficient", r"(CUDA|HIP) driver version is insufficient"),
    _M("driver too old", "hiperrorinsufficientdriver", r"(hip)ErrorInsufficientDriver"),
    _M("driver mismatch", "mismatch", r"NVML: Driver/library version mismatch"),
    _M("driver mismatch", "combination", r"unsupported display driver / cuda driver combination"),
    _M(
        "GPU fault",
        "fault",
        r"Memory access fault by GPU node|amdgpu.{0,50}?\[(?:gfx|mm)hub\d?\] (?:no-retry |retry )?page fault",
    ),
    _M(
        "GPU fault",
        "hang mes",
        r"HW Exception by GPU node.{0,80}?GPU Hang|MES failed to respon(?:d to|se) msg",
    ),
    _M("GPU fault", "timeout reset", r"ring (?:gfx|comp|sdma)[\w.]{0,12} timeout, |amdgpu: GPU reset begin"),
    _M(
        "GPU fault",
        "illegal unspecified",
        r"(?:HIP|ROCm|CUDA) (?:error|warning): (?:an illegal memory access|unspecified launch failure)",
    ),
    _M(
        "GPU fault",
        "critical aperture",
        r"Memory critical error by agent|HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
    ),
    _M("GPU fault", "timeout", r"detected that a driver timeout has occurred"),
    _M("GPU fault", "fallen", r"GPU has fallen off the bus"),
    _M("IOMMU warning", "iommu", r"Missing \"?iommu=pt\"? from kernel command line"),
    _M("NUMA balancing", "balancing", r"NUMA auto balancing enabled|kernel\.numa_balancing = 1", "on"),
    _M(
        "tool not found",
        "rocminfo hipcc hipconfig smi",
        r"\b(rocminfo|hipcc|hipconfig|rocm-smi|amd-smi): (?:command )?not found",
    ),
    _M(
        "tool not found",
        "rocminfo hipcc",
        r"(?:command not found: |Command ')(rocminfo|hipcc|rocm-smi)(?:' not found|(?!\S))",
    ),
    _M("tool not found", "recognized", r"'(hip[Ii]nfo|hipcc)(?:\.exe)?' is not recognized"),
    _M("library missing", "shared", rf"({_OWN_LIBRARY}): cannot open shared object file"),
    _M("library missing", "dll", rf"(?i:({_OWN_DLL}){_NOT_FOUND})"),
    _M(
        "MSVC missing",
        "dll",
        rf"(?i:((?:vcruntime140(?:_1)?|msvcp140|api-ms-win-crt-[\w-]{{1,30}})\.dll){_NOT_FOUND})",
    ),
    _M("MSVC missing", "redistributable", r"Microsoft Visual C\+\+ Redistributable is not installed"),
    _M(
        "library mismatch",
        "undefined version",
        rf"({_OWN_LIBRARY}): (?:undefined symbol|version .?(?:ROCR|hip)_[\d.]+' not found)",
    ),
    _M(
        "foreign extension",
        "libtorch libc",
        r"(lib(?:torch|c10)_(?:cuda|hip))\.so: cannot open shared object",
    ),
    _M("executable stack", "executable", rf"({_OWN_LIBRARY}): cannot enable executable stack"),
    _M(
        "no device",
        "hiperrornodevice nodevice",
        r"(?:Returned |: |\(|\")(hip)ErrorNoDevice|HIP_ERROR_NoDevice",
        "hip",
    ),
    _M("no device", "gpus capable", r"No HIP GPUs are available|no ROCm-capable device is detected", "hip"),
    _M(
        "no device",
        "gpus capable",
        r"No CUDA GPUs are available|no CUDA-capable device is detected|CUDA_ERROR_NO_DEVICE",
    ),
    _M(
        "no device",
        "hipinit hipgetdevicecount",
        r"failed call to hipInit|error from hipGetDeviceCount",
        "hip",
    ),
    _M(
        "no device",
        "detect see find recognize recognise",
        r"(?:[Tt]orch|Tensor[Ff]low) (?:still )?(?:doesn't|does not|can't|cannot|won't) "
        r"(?:detect|see|find|recogni[sz]e) (?:my|the|any) (?:AMD )?(?:GPU|card)\b(?!'| [a-z]+ing| mem| usage)",
    ),
    _M("no device", "registering", r"Skipping registering GPU devices"),
    _M("no device", "able discovered", r"Torch is not able to use GPU|no compatible GPUs were discovered"),
    _M("no GPU support", "compiled", r"Torch not compiled with CUDA enabled", "cpu"),
    _M("no GPU support", "found", r"Found no NVIDIA driver on your system", "cuda"),
    _M(
        "no GPU support",
        "linked built",
        r"not linked with support for mps devices|install was not built with MPS enabled",
        "cpu",
    ),
    _M(
        "no kernel image",
        "tensilelibrary",
        rf"rocBLAS error: Cannot read .{{0,300}}?TensileLibrary.{{0,200}}? GPU arch ?: ({TARGET})",
    ),
    _M(
        "no kernel image",
        "tensilelibrary",
        r"rocBLAS error: Cannot read .{0,300}?TensileLibrary\S{0,30}: (?:Illegal seek|No such file)",
    ),
    _M(
        "no kernel image",
        "ignoring",
        rf"Ignoring visible gpu device .{{0,200}}? AMDGPU version ?: ({TARGET})",
    ),
    _M(
        "no kernel image",
        "function",
        r"(?:HIP|ROCm|CUDA) error: [Ii]nvalid device function|hipErrorInvalidDeviceFunction",
    ),
    _M(
        "no kernel image",
        "image",
        r"no kernel image is available for execution|(?:HIP|ROCm|CUDA) error: device kernel image is invalid",
    ),
    _M(
        "no kernel image",
        "hiperrornobinaryforgpu isa",
        r"hipErrorNoBinaryForGpu\W|HSA_STATUS_ERROR_INVALID_ISA",
    ),
    _M(
        "no kernel image",
        "capability",
        r"CUDA capability (sm_\d{2,3}) is not compatible with the current PyTorch",
    ),
    _M(
        "no kernel image",
        "supported",
        rf"amdgpu (?:\[\d\] |is not supported.{{0,200}}?gpu_type=)({TARGET})(?: is not supported| gpu=| library=)",
    ),
    _M("invalid override", "override", r"HSA_OVERRIDE_GFX_VERSION (\S{1,20}) is invalid"),
    _M("search", "evaluateinvokers", r"Info2? \[EvaluateInvokers\] \w"),
    _M("search", "regenerating", r"Find-db regenerating"),
    _M("search", "autotune", r"AUTOTUNE (?:mm|addmm|bmm|convolution)\("),
    _M(
        "exhaustive search",
        "searching",
        r"Searching the best solution (?:in the|among) \d|Runs left ?: \d{1,9}, min time",
    ),
    _M("exhaustive search", "genericsearch monitor", r"\[(?:GenericSearch|Monitor)\] \d{1,6}/\d"),
    _M(
        "naive chosen",
        "chosen",
        r"Chosen Algorithm: ConvDirectNaiveConv\w{3}(?: ?, \d{1,12}, ([\d.]{1,12}))?",
    ),
    _M("naive chosen", "solution immediate", r"Solution: \d{1,3}/ConvDirectNaiveConv\w{3}"),
    _M("naive chosen", "solver", r"Immediate\] solver_id = ConvDirectNaiveConv\w{3}"),
    _M("workspace", "workspace", r"Solver <(\S{1,80}?)>, workspace required: \d{1,15}, provided ptr: "),
    _M("workspace", "workspace", r"\[IsEnoughWorkspace\].{0,160}?workspace required: \d"),
    _M(
        "system database",
        "kdb",
        r"(?:Missing|Unable to read) system database file: ?\"?(?:\S{0,200}[/\\])?(\w{1,40}\.kdb)",
    ),
    _M("system database", "database", r"(?:Missing|Unable to read) system database file"),
    _M("system database", "unreadable", r"File is unreadable: .{0,250}?(gfx[\w.]{1,40}\.f?db\.txt)"),
    _M("user database", "formed", rf"Ill-formed record: .{{0,200}}?{_USER_FILES}"),
    _M("user database", "sqlite", r"Internal error while accessing SQLite database: \w"),
    _M(
        "user database",
        "sqlite",
        r"sqlite_db\.[ch]pp:\d+: .{0,60}?(?:[Cc]annot open|unable to open|Timeout while waiting|is locked|readonly)",
    ),
    _M(
        "user database",
        "unwritable directory",
        r"(?:ile is unwritable|Unable to create a directory|Cannot open database file): ?.{0,200}?"
        rf"(?:{_USER_FILES}|miopen)",
    ),
    _M(
        "user database",
        "filesystem",
        rf"filesystem(?:::\w{{1,30}}| error): (?!Too many).{{0,250}}?(?:{_USER_FILES}|miopen)",
    ),
    _M(
        "user database",
        "denied only quota",
        rf"(?:Permission denied|Read-only file system|Disk quota exceeded)\W{{1,4}}\S{{0,200}}?{_USER_FILES}",
    ),
    _M(
        "networked database",
        "isnetworkedfilesystem",
        r"\[IsNetworkedFilesystem\] .{0,200}?'(NFS|LUSTRE|GPFS|CIFS|SMB2?|CEPH)_",
    ),
    _M("no solver", "suitable", r"No suitable algorithm was found to execute the required convolution"),
    _M("compile failed", "hiprtc build", r"Code object build failed|HIPRTC_ERROR_COMPILATION"),
    _M("attention", "experimental", r"attention on .{0,40}? is still experimental", "experimental"),
    _M("attention", "compiled", r"Torch was not compiled with memory efficient attention", "not compiled"),
    _M("attention", "compiled", r"Torch was not compiled with flash attention", "no flash"),
    _M(
        "attention",
        "compiled",
        r"(?:Flash|Mem Efficient) attention was not compiled for current AMD GPU",
        "not compiled",
    ),
    _M("BLAS refused", "hipblaslt", r"Attempting to use hipBLASLt on an? unsupported architecture"),
    _M(
        "BLAS refused",
        "rocblaslt",
        r"rocblaslt (?:error|warning): (?:Cannot read|Could not load|No paths matched)",
    ),
    _M("BLAS refused", "hipblaslt", r"hipBlasLT failed, falling back to [Tt]ensile"),
    _M(
        "CPU fallback",
        "fall",
        r"operator '?([\w:.]{1,100})'? is not currently supported on the (?:MPS|DML) backend and will fall back",
    ),
    _M(
        "CPU fallback",
        "fallback falling",
        r"Aten Op fallback from XPU to CPU|MPS: .{0,160}?Falling back on CPU",
    ),
    _M(
        "too many workers",
        "dataloader",
        r"DataLoader will create (\d{1,4}) worker processes in total\. Our suggested max",
    ),
    _M(
        "non-finite loss",
        "loss",
        # A progress bar has no loss before its first step, and the lowest or validation loss starts at infinity.
        r"(?<!\?it/s,.)(?<![Bb]est.)\b(?!best|min|lowest)"
        r"(?!(?:[Vv]al|eval)\w{0,7}_[Ll]oss\W{1,4}inf|(?:(?<=[Vv]al.)|(?<=[Vv]alidation.))[Ll]oss\W{1,4}inf)"
        r"(?:\w{1,10}_)?[Ll]oss"
        r"['\"]?(?:: ?| ?= ?| (?=nan [|,]))(?:tensor\()?(?:nan|NaN|-?inf)\b",
    ),
    _M("non-finite loss", "nans", r"A tensor with (?:all )?NaNs was produced in", "The picture"),
    _M(
        "non-finite loss",
        "cast",
        r"invalid value encountered in cast\s{1,6}\w{1,12} = Image\.fromarray",
        "The picture",
    ),
    _M("non-finite loss", "nan", r"Function '\w{1,60}' returned nan values", "A gradient"),
    _M(
        "out of memory",
        "memory",
        r"(?:HIP|CUDA) out of memory\. (Tried to allocate "
        r"(?:(?s:(?!Tried).){1,500}?(?:unallocated|total by PyTorch))?)",
    ),
    _M(
        "out of memory",
        "memory",
        r"(?:(?:HIP|CUDA|ROCm) error|(?:cuda|hip)Malloc failed): out of memory|MPS backend out of memory",
    ),
    _M(
        "out of memory",
        "outofmemoryerror hiperroroutofmemory",
        r"OutOfMemoryError: (?:Allocation on device|(?:HIP|CUDA) out of)|(?:Returned|:) hipErrorOutOfMemory",
    ),
    _M(
        "out of memory",
        "oom alloc",
        r"OOM when allocating tensor with shape.{0,200}?GPU|(?:HIP|CU)BLAS_STATUS_ALLOC_FAILED when",
    ),
    _M(
        "no cache room",
        "blocks kv",
        r"No available memory for the cache blocks|KV cache is needed, which is larger than the available"
        r"|is larger than the maximum number of tokens that can be stored in KV cache",
    ),
    _M(
        "memory taken",
        "startup",
        r"Free memory on device (?:\S{1,8} )?\(([\d.]{1,7}/[\d.]{1,7}) GiB\) on startup is less than desired",
    ),
    _M("tiled retry", "tiled", r"Ran out of memory when regular VAE (?:de|en)coding"),
    _M("mapping failed", "svm", r"SVM mapping failed, exceeds resident system memory limit"),
    _M("partly loaded", "partially", r"loaded partially; .{0,80}? (\d{4,6})\.\d\d MB offloaded"),
    _M("dedicated memory", "ready", r"\b(\d{3,7})M of VRAM memory ready"),
    _M("shared memory", "ready", r"\b(\d{3,7})M of GTT memory ready"),
    _M("offered memory", "vram", r"Total VRAM (\d{3,7}) MB, total RAM"),
    _M("timer", "invalid", r"Invalid elapsed time detected", "MIOpen"),
    _M(
        "timer",
        "hipeventelapsedtime elapsed",
        r"(?:hipEventElapsedTime|\.elapsed_time)(?:\([\w,&]{0,30}(?: [\w,&]{1,20}){0,2}\))?\)?"
        r"(?::| =| ->| returns| returned| gives| reads)? -\d{1,9}\.\d|GPU Kernel Time .{0,40}?Elapsed: -\d",
    ),
    _M("solver library missing", "grouped", rf"CK grouped conv library not found for device ({TARGET})"),
    _M("library failed", "runtimeerror", r"RuntimeError: (miopenStatus(?:Unknown|Internal)Error)"),
    _M(
        "library failed",
        "hipblas",
        r"error: (HIPBLAS_STATUS_(?:INTERNAL_ERROR|NOT_SUPPORTED|INVALID_VALUE|EXECUTION_FAILED))",
    ),
    _M("extension failed", "nms", r"operator (torchvision)::nms does not exist"),
    _M("extension failed", "bitsandbytes", r"Attempted to use (bitsandbytes) native library functionality"),
    _M(
        "extension failed", "xformers", r"Could not run '(xformers)::\w{1,60}' with arguments from the 'CUDA'"
    ),
    _M("peer access", "hipipcgetmemhandle", r"hipIpcGetMemHandle failed ?: invalid argument"),
    _M("recompile limit", "dynamo", r"dynamo hit config\.(?:recompile|cache_size)_limit \((\d{1,5})\)"),
    _M(
        "no distributed",
        "distributed",
        r"No module named 'torch\._C\._distributed_c10d'"
        r"|'torch\.distributed' has no attribute '(?:is_initialized|init_process_group)'",
    ),
    _M("runtime crashed", "faulting", r"Faulting module(?: name)?: (amdhip64\w{0,4}\.dll)"),
    _M(
        "runtime crashed",
        "violation",
        r"fatal exception: access violation(?s:.{0,400}?)torch.{0,2}cuda.{0,2}_{0,2}init",
        "The GPU's runtime",
    ),
    _M(
        "kernel too large",
        "shared",
        r"(?:OutOfResources|Error|!!!):? (?:out of resource: )?shared memory, Required: (\d{1,9})",
    ),
    _M(
        "capture failed",
        "capturing capture",
        r"(?:HIP|CUDA) error: operation (?:not permitted when stream is capturing"
        r"|failed due to a previous error during capture)",
    ),
    _M(
        "collective timeout",
        "watchdog",
        r"Watchdog caught collective operation timeout: WorkNCCL\((?:SeqNum=(\d{1,12}),)?",
    ),
    _M(
        "profiler hung",
        "interposition",
        r"queue_interposition\.cpp:\d{1,5}\] Async signal handler still waiting",
    ),
    _M(
        "loader memory",
        "shm shared",
        r"might be caused by insufficient shared memory \(shm\)|dataloader's workers are out of shared memory"
        r"|unable to (?:write to file|allocate shared memory\(shm\) for file) </torch_",
    ),
    _M(
        "no flash attention",
        "flashattention",
        r"FlashAttention only supports (AMD MI200|Ampere) GPUs or newer",
    ),
    _M(
        "graphs skipped",
        "cudagraphs",
        r"skipping cudagraphs due to (cpu device|mutated inputs|multiple devices)",
    ),
    _M("no Triton", "triton", r"Cannot find a working triton installation"),
    _M(
        "no provider",
        "provider",
        r"Specified provider '(ROCM|MIGraphX|CUDA)ExecutionProvider' is not in available provider names\. ?"
        r"Available providers: '(?:AzureExecutionProvider, )?CPUExecutionProvider'",
    ),
    _M("script device", "supported", r"FP16 is not supported on CPU; using FP32 instead", "cpu"),
    _M("fused kernels absent", "fast", r"The fast path is not available because one? of"),
    _M("sliced attention", "quadratic", r"Using sub quadratic optimization for attention"),
    _M("MIOpen off", "cudnn", r"Set: torch\.backends\.cudnn\.enabled = False"),
)


# A later run that lists the GPU disproves these, unless it was another user's or in another place.
_BLOCKING = ("amdgpu", "kfd", "outside group", "runtime failed")
_LATER_SUCCESS = re.compile(
    r"(?s).{0,400}?\b(?:after|now|current(?:ly)?|today)\b.{0,400}?(?:hsa agents|name: gfx|\bable to open)"
)
_ELSEWHERE = re.compile(
    r"sudo \S*rocminfo|\b(?:root|host|outside|container|docker|other|unable|not loaded)\b"
)


def read_messages(passage: Passage, facts: Facts) -> None:
    for message in MESSAGES:
        if not passage.has(*message.words.split()):
            continue
        shown: set[str] = set()
        for match in passage.reported(message.pattern.replace(" ", r"\s")):
            if message.topic in _BLOCKING and message.value not in ("loaded", "open"):
                later = _LATER_SUCCESS.match(passage.lowered, match.end())
                if later and not _ELSEWHERE.search(later[0]):
                    continue
            citation = passage.cite(match)
            if (text := citation.partition(": ")[2]) not in shown:
                shown.add(text)
                facts.learn(message.topic, message.value or (match.groups() or [""])[0] or "", citation)
            if len(shown) == MOST_EVIDENCE:
                break
