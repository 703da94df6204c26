project = 'nova-pci-guard'
extensions = ['oslo_config.sphinxext', 'reno.sphinxext']
